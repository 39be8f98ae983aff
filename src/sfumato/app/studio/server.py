"""The HTTP server. Its files are in a temporary directory that is removed when it stops."""

import asyncio
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from sfumato.errors import SfumatoError
from sfumato.extras import require_extra

MAX_UPLOAD_SIZE = "200mb"


def run_server(
    model: str, device: str | None, host: str, port: int, password: str | None, on_ready: Callable[[str], object]
) -> None:
    """Run until interrupted. `on_ready` receives the page's URL. Port 0 selects a free port."""
    require_extra("studio", "the studio")
    from sfumato.app.studio.guard import CLOSE_ROUTE, AccessGuard, is_loopback

    if not (is_loopback(host) or password):
        raise SfumatoError(f"listening on {host} admits other machines, so it needs a password: set SFUMATO_PASSWORD")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SfumatoError(f"cannot listen on {host}, port {port} ({error.strerror}): try another --port") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also removes the directory
    with listener, tempfile.TemporaryDirectory(prefix="sfumato-") as temporary:
        directory = Path(temporary).resolve()
        os.environ.update(
            GRADIO_TEMP_DIR=str(directory), GRADIO_ANALYTICS_ENABLED="False"
        )  # read as Gradio is imported
        import fastapi
        import gradio as gr
        import uvicorn

        from sfumato.app.studio.page import CSS, THEME, build_page
        from sfumato.app.studio.session import CLOSE_TIMEOUT_SECONDS, SessionStore
        from sfumato.pipelines.stylizer import Stylizer

        store, app = SessionStore(Stylizer.from_pretrained(model, device), directory, model), fastapi.FastAPI()

        @app.post(CLOSE_ROUTE + "{session_id}")
        async def schedule_close(session_id: str) -> None:
            asyncio.get_running_loop().call_later(CLOSE_TIMEOUT_SECONDS, store.close_session, session_id)

        disabled = dict.fromkeys(
            ("ssr_mode", "enable_monitoring", "run_history", "pwa", "mcp_server", "show_error"), False
        )
        app = gr.mount_gradio_app(
            app, build_page(store), "", max_file_size=MAX_UPLOAD_SIZE, footer_links=[], theme=THEME, css=CSS, **disabled
        )
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/")
        config = uvicorn.Config(
            AccessGuard(app, directory, password), ws="none", log_level="critical", timeout_graceful_shutdown=1
        )
        uvicorn.Server(config).run([listener])
