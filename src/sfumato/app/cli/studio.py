from typing import Annotated

import typer

from sfumato.app.cli import common
from sfumato.storage.catalog import DEFAULT_MODEL


def studio(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 7860,
    host: Annotated[str, typer.Option(help="Any other address needs a password.")] = "127.0.0.1",
    password: Annotated[str | None, typer.Option(envvar="SFUMATO_PASSWORD", help="Asked for by the browser.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
    model: common.Model = DEFAULT_MODEL,
    device: common.Device = None,
) -> None:
    """Stylize and paint on a local web page."""
    import webbrowser

    from sfumato.app.studio.server import run_server

    def announce_url(url: str) -> None:
        typer.echo(f"The studio is at {url} until you press Ctrl-C.")
        if browser:
            webbrowser.open(url)

    run_server(model, device, host, port, password, announce_url)
