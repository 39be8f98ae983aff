"""The components of the Stylize tab, and the mapping between them and a session."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, cast

import gradio as gr

from sfumato.app.studio.events import MAX_SEED, Event, Updates
from sfumato.app.studio.session import MAX_STYLES, EditorTarget, SelectedStyle, SessionState, StylizeRequest
from sfumato.app.studio.viewer import (
    build_style_picker,
    build_viewer,
    describe_mask_editor,
    encode_data_url,
    get_viewer_state,
    render_style_image,
)
from sfumato.errors import SfumatoError
from sfumato.pipelines.options import Options, Request

create_slider = functools.partial(gr.Slider, step=0.05, buttons=[], min_width=130)
create_seed_field = functools.partial(gr.Number, 0, precision=0, minimum=0, maximum=MAX_SEED, min_width=130)
create_small_button = functools.partial(gr.Button, size="sm", min_width=64, scale=0)

DETAIL_MASK_LABEL = "Brush where to keep detail"


class StyleRow(NamedTuple):
    row: Any
    label: Any
    weight: Any
    mask: Any
    crop: Any
    remove: Any


class Controls:
    def __init__(self, defaults: Request) -> None:
        with gr.Row():
            with gr.Column(scale=3, min_width=300, elem_classes="viewer-column"):
                self.viewer = build_viewer("viewer", "Drop a photo here, and select a style.")
                with gr.Row():
                    self.photo = gr.UploadButton("Open a photo", min_width=130)
                    self.export = gr.Button("Export PNG", variant="primary", interactive=False, min_width=130)
                with gr.Row(visible=False, equal_height=True) as self.export_row:
                    self.download = gr.File(show_label=False, interactive=False, scale=4, height=90, elem_id="download")
                    self.cancel = gr.Button("Cancel", scale=0, min_width=100)
            with gr.Column(scale=2, min_width=300):
                with gr.Tabs():
                    with gr.Tab("Built in"):
                        self.picker = build_style_picker()
                    with gr.Tab("Your paintings"):
                        self.paintings = gr.File(
                            file_count="multiple", show_label=False, height=170, elem_id="paintings"
                        )
                    with gr.Tab("From words"):
                        self.prompt = gr.Textbox(
                            label="Describe a painting",
                            placeholder="a stormy sea",
                            submit_btn="Use it",
                            max_length=2000,
                        )
                self.blend = gr.Checkbox(label="Blend the next style with these", container=False)
                self.rows = [_build_style_row(index) for index in range(MAX_STYLES)]
                self.settings = _build_settings(defaults)
                self.detail_mask = gr.Button(DETAIL_MASK_LABEL, size="md", visible=defaults.detail is not None)
        with gr.Accordion("Guidance grid", open=False):
            self.render_grid = gr.Button("Paint the grid, then click a cell to apply its scales")
            self.grid = gr.Image(show_label=False, interactive=False, buttons=[], visible=False, elem_id="grid")
        with gr.Accordion("The command that reproduces this image", open=False):
            self.command = gr.Textbox(
                label="Run it in the photo's directory", interactive=False, buttons=["copy"], elem_id="command"
            )
            self.required_files = gr.File(
                label="Save these files there first", interactive=False, visible=False, elem_id="required-files"
            )
        self.inputs = [*self.settings.values(), *(row.weight for row in self.rows)]
        self.view_outputs = [
            self.viewer,
            self.picker,
            self.detail_mask,
            *(component for row in self.rows for component in row),
        ]

    def read_request(self, event: Event) -> StylizeRequest:
        """Build a request from an event that has `self.inputs`. Raise SfumatoError if it is incomplete or invalid."""
        session = event.session
        session.settings = {component: event.values[component] for component in self.settings.values()}
        options = cast(Options, {name: event.read_value(component) for name, component in self.settings.items()})
        if not (session.photo and session.styles):
            raise SfumatoError("Select a style." if session.photo else "Open a photo.")
        for index, selected in enumerate(session.styles):
            if _has_weight(selected, session.styles):
                session.update_style(index, weight=event.read_value(self.rows[index].weight))
        active = [each for each in session.styles if each.weight or not _has_weight(each, session.styles)]
        if not active:
            raise SfumatoError("At least one style must have a weight above 0.")
        styles = tuple(each if _has_weight(each, active) else replace(each, weight=1) for each in active)
        return StylizeRequest(session.photo, styles, options | Options(detail_mask=session.detail_mask))

    def get_view_updates(self, session: SessionState) -> Updates:
        """Return the updates of `self.view_outputs` that show the photo, styles and editor of `session`."""
        updates = {row.row: gr.update(visible=index < len(session.styles)) for index, row in enumerate(self.rows)}
        for index, (selected, row) in enumerate(zip(session.styles, self.rows, strict=False)):
            updates[row.label] = selected.label + ", masked" * bool(selected.mask) + ", cropped" * bool(selected.crop)
            updates[row.weight] = gr.update(visible=_has_weight(selected, session.styles))
            updates[row.mask] = get_toggle_update("Mask", session.editor == EditorTarget("mask", index))
            updates[row.crop] = get_toggle_update("Crop", session.editor == EditorTarget("crop", index))
        label = "Edit the detail mask" if session.detail_mask else DETAIL_MASK_LABEL
        updates[self.detail_mask] = get_toggle_update(label, session.editor == EditorTarget("detail_mask"))
        updates[self.picker] = [selected.label for selected in session.styles if not selected.file]
        return updates | {self.viewer: get_viewer_state(session.photo, _describe_editor(session))}


def get_toggle_update(label: str, is_active: bool) -> Any:
    return gr.update(value="Done" if is_active else label, variant="primary" if is_active else "secondary")


def _describe_editor(session: SessionState) -> dict[str, Any] | None:
    if not (target := session.editor):
        return None
    if target.kind == "detail_mask":
        return describe_mask_editor(target, session.detail_mask, "Brush where to keep detail, such as faces.")
    selected = session.styles[target.style_index]
    if target.kind == "mask":
        return describe_mask_editor(target, selected.mask, f"Brush where {selected.label} applies.")
    image = render_style_image(selected.style)
    painting = {"url": encode_data_url(image), "size": image.size}
    hint = f"Drag a rectangle over the part of {selected.label} to use."
    return {"target": target, "hint": hint, "painting": painting, "crop": selected.crop}


def _has_weight(selected: SelectedStyle, styles: list[SelectedStyle]) -> bool:
    """Return whether the weight of `selected` has an effect: masked and unmasked styles blend separately."""
    return sum(bool(other.mask) == bool(selected.mask) for other in styles) > 1


def _build_style_row(index: int) -> StyleRow:
    with gr.Column(visible=False, elem_classes="style-row", elem_id=f"style-{index}") as row:
        with gr.Row():
            label = gr.HTML("", html_template="{{value}}", js_on_load=None, elem_classes="style-label", min_width=60)
            buttons = [create_small_button(text) for text in ("Mask", "Crop", "Remove")]
        weight = create_slider(0, 4, 1, label=f"Weight {index + 1}", visible=False)
    return StyleRow(row, label, weight, *buttons)


def _build_settings(defaults: Request) -> dict[str, Any]:
    settings = {}
    with gr.Group(), gr.Row(elem_classes="settings"):
        settings["strength"] = create_slider(0, 1, defaults.strength, label="Strength")
        settings["content_scale"] = create_slider(0.25, 4, defaults.content_scale, label="Content")
        settings["style_scale"] = create_slider(0, 8, defaults.style_scale, label="Style")
        if defaults.detail is not None:
            settings["detail"] = create_slider(0, 1, defaults.detail, label="Detail")
        settings["brush"] = create_slider(0, 4, defaults.brush, label="Brush")
        settings["seed"] = create_seed_field(label="Seed")
        settings["keep_color"] = gr.Checkbox(label="Keep the photo's colours", min_width=130)
    return settings
