"""What commands print, and `-` for standard input and output."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from sfumato.errors import SfumatoError
from sfumato.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from sfumato.batch.runner import Outcome


def escape_controls(text: object) -> str:
    """Return `text` as one line in which no file name can act as a terminal command."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def print_error(problem: object) -> None:
    typer.echo("Error: " + escape_controls(" ".join(str(problem).splitlines())), err=True)


@contextmanager
def show_progress(total: int) -> Iterator[ProgressCallback]:
    """Yield a callback whose increments sum to `total`. It draws a bar only if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from tqdm import tqdm

    layout = "Painting {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=total + 1e-6, bar_format=layout, leave=False) as bar:
        yield lambda increment: bar.update(min(increment, total - bar.n))


class Output:
    """A command's `--out` and `--json`. Standard input and output go through temporary files.

    Attributes:
        path: the value of `--out` to write to.
    """

    def __init__(self, out: str | None, as_json: bool) -> None:
        self.path, self._as_json, self._to_stdout = out, as_json, out == "-"
        self._directory: Path | None = None
        if self._to_stdout and as_json:
            raise SfumatoError("--json and -o - both write to standard output: give only one")
        if self._to_stdout and sys.stdout.isatty():
            raise SfumatoError("-o - writes a PNG to standard output, which is a terminal: redirect it")

    def __enter__(self) -> "Output":
        if self._to_stdout:
            self.path = str(self._get_temporary_path("stdout.png"))
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if self._directory:
            shutil.rmtree(self._directory)
            if isinstance(error, SfumatoError):
                error.args = (self._hide_directory(error),)

    def resolve_input(self, name: str) -> Path:
        """Return the path `name`, or for `-` a file that holds standard input."""
        if name != "-":
            return Path(name)
        if sys.stdin.isatty():
            raise SfumatoError("- reads an image from standard input, which is a terminal: pipe one in")
        with (path := self._get_temporary_path("stdin")).open("ab") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        return path

    def report_file(self, source: object, target: Path, status: str = "painted", problem: str | None = None) -> None:
        """Print the line for one output, or copy the output itself to standard output."""
        if problem:
            print_error(problem := self._hide_directory(problem))
        if self._as_json:
            values = {"source": self._hide_directory(source), "target": str(target), "status": status}
            typer.echo(json.dumps(values | {"problem": problem}))
        elif self._to_stdout and not problem:
            typer.echo(target.read_bytes(), nl=False)
        elif not problem:
            typer.echo(escape_controls(target) + " (done already)" * (status == "kept"))

    def report_batch(self, run_batch: Callable[[ProgressCallback], Iterable["Outcome"]], job_count: int) -> None:
        """Run a batch under a progress bar and report each outcome. Exit with status 1 if any job failed."""
        failure_count = 0
        with show_progress(job_count) as progress:
            for outcome in run_batch(progress):
                if sys.stderr.isatty():
                    typer.echo("\r\x1b[K", nl=False, err=True)  # erases the bar, which its next update redraws
                self.report_file(*outcome)
                failure_count += outcome.status == "failed"
                progress(outcome.status != "painted")
        if failure_count and job_count > 1:
            print_error(f"{failure_count} of {job_count} files were not painted")
        if failure_count:
            raise typer.Exit(1)

    def _get_temporary_path(self, name: str) -> Path:
        self._directory = self._directory or Path(tempfile.mkdtemp(prefix="sfumato-"))
        return self._directory / name

    def _hide_directory(self, text: object) -> str:
        return re.sub(re.escape(str(self._directory)) + ".", "", str(text)) if self._directory else str(text)
