"""The command line. Commands import torch only when they run."""

import io
import logging
import sys

import typer

from sfumato import __version__
from sfumato.app.cli import (
    download,
    evaluate,
    experiment,
    export,
    grid,
    import_,
    paint,
    prepare,
    studio,
    styles,
    stylize,
    train,
)
from sfumato.app.cli.output import print_error
from sfumato.app.cli.style_arguments import OrderedCommand
from sfumato.errors import SfumatoError
from sfumato.extras import describe_missing_module

app = typer.Typer(help="Paintings from small diffusion models.", pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=OrderedCommand)(stylize.stylize)
app.command()(paint.paint)
app.command()(studio.studio)
app.command(cls=OrderedCommand)(grid.grid)
app.add_typer(styles.app, name="styles")
app.command()(download.download)
app.command("import")(import_.import_)
app.add_typer(export.app, name="export")
app.command()(prepare.prepare)
app.command()(train.train)
app.add_typer(evaluate.app, name="evaluate")
app.add_typer(experiment.app, name="experiment")


@app.callback(invoke_without_command=True)
def print_version_or_help(
    context: typer.Context, version: bool = typer.Option(False, "--version", help="Print the version.")
) -> None:
    if version or context.invoked_subcommand is None:
        typer.echo(__version__ if version else context.get_help())
        raise typer.Exit


def main() -> None:
    """Run a command. An error that the user can correct ends in one line and a non-zero exit status."""
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name may not fit the encoding; stderr escapes already
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "backslashreplace")
    try:
        sys.exit(app(prog_name="sfumato", standalone_mode=False))
    except SfumatoError as error:
        print_error(error)
    except ModuleNotFoundError as error:
        print_error(describe_missing_module(error))
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else error)
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        print_error(error.format_message())
        sys.exit(2)
    sys.exit(1)
