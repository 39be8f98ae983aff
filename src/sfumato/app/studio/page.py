"""The Gradio application: theme, tabs, and the restoration of a session after a reload."""

from pathlib import Path
from typing import Any

import gradio as gr

from sfumato.app.studio.events import Event, Updates
from sfumato.app.studio.guard import CLOSE_ROUTE
from sfumato.app.studio.paint_tab import PaintTab
from sfumato.app.studio.session import SessionStore
from sfumato.app.studio.stylize_tab import StylizeTab

MAX_QUEUE_SIZE = 32
CSS = Path(__file__).with_name("page.css").read_text("utf-8")
THEME = gr.themes.Default(
    primary_hue="teal", neutral_hue="stone", font=["system-ui", "sans-serif"], font_mono=["monospace"]
).set(  # Text has a contrast ratio of at least 4.5:1.
    color_accent="*primary_700",
    body_text_color_subdued="*neutral_600",
    **dict.fromkeys(("button_primary_background_fill", "button_primary_background_fill_dark"), "*primary_700"),
    **dict.fromkeys(
        ("button_primary_background_fill_hover", "button_primary_background_fill_hover_dark"), "*primary_800"
    ),
)

# Gradio's `unload` event also fires on a dropped connection, and Gradio reloads the page when it reconnects. So a
# session ends only after `pagehide`, and its id passes to the reloaded page. A duplicated tab gets no id.
READ_PREVIOUS_ID = """() => {
  const previousId = sessionStorage.getItem("session") || "";
  sessionStorage.removeItem("session");
  return previousId;
}"""
WATCH_PAGE_HIDE = f"""(sessionId) => addEventListener("pagehide", (event) => {{
  sessionStorage.setItem("session", sessionId);
  if (!event.persisted) navigator.sendBeacon("{CLOSE_ROUTE}" + sessionId);
}})"""


def build_page(store: SessionStore) -> Any:
    def resume_session(previous_id: str, request: gr.Request) -> str:
        store.transfer_session(previous_id, request.session_hash)
        return str(request.session_hash)

    def restore_settings(event: Event) -> Updates:
        return dict(event.session.settings)

    with gr.Blocks(title="Sfumato", analytics_enabled=False, fill_width=True) as page:
        session_id, revision = gr.Textbox(visible="hidden"), gr.Textbox(visible="hidden")
        with gr.Tabs(selected="stylize", elem_id="tabs") as tabs:
            with gr.Tab("Stylize", id="stylize"):
                stylize_tab = StylizeTab(store, revision)
            with gr.Tab("Paint", id="paint"):
                paint_tab = PaintTab(store, stylize_tab, tabs)
        resumed = page.load(resume_session, session_id, session_id, js=READ_PREVIOUS_ID, api_visibility="private")
        resumed.then(None, session_id, js=WATCH_PAGE_HIDE)
        stylize_tab.register_change(resumed.then, restore_settings, outputs=[*stylize_tab.controls.settings.values()])
        paint_tab.register_change(resumed.then, lambda event: {})
    return page.queue(api_open=False, max_size=MAX_QUEUE_SIZE)
