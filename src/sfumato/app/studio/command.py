"""The command line that reproduces a request."""

import shlex
from pathlib import Path

from sfumato import __version__
from sfumato.app.studio.session import SessionStore, StylizeRequest
from sfumato.media.files import compute_digest
from sfumato.pipelines.prompts import slugify
from sfumato.storage.catalog import DEFAULT_MODEL


def build_command(store: SessionStore, request: StylizeRequest) -> str:
    """Return a POSIX shell command to run in a directory with the photo and `list_required_files(request)`.

    Its output name has a hash of the inputs, so it never collides with the result of other inputs.
    """
    arguments, defaults = ["sfumato", "stylize", _escape_path(request.photo.path.name)], store.check_options()
    for selected in request.styles:
        weight = f":{selected.weight}" if selected.weight != 1 else ""
        arguments += ["--style", (selected.file.name if selected.file else selected.label) + weight]
        arguments += ["--mask", selected.mask.name] if selected.mask else []
        arguments += ["--crop", ",".join(map(str, selected.crop))] if selected.crop else []
    for name, value in request.options.items():
        if value != getattr(defaults, name, None):
            text = value.name if isinstance(value, Path) else str(value)
            arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    if store.model != DEFAULT_MODEL:
        arguments += ["--model", str(Path(store.model).resolve()) if Path(store.model).is_dir() else store.model]
    input_hash = compute_digest([repr([__version__, request.photo.content_hash, arguments]).encode()])
    return shlex.join([*arguments, "-o", _escape_path(f"{get_output_stem(request)}-{input_hash[:6]}.png")])


def list_required_files(request: StylizeRequest) -> list[Path]:
    paths = [path for selected in request.styles for path in (selected.file, selected.mask)]
    files = {path.name: path for path in (*paths, request.options.get("detail_mask")) if isinstance(path, Path)}
    return list(files.values())


def get_output_stem(request: StylizeRequest) -> str:
    labels = slugify(" ".join(Path(selected.label).stem for selected in request.styles))
    return f"{request.photo.path.stem[:40]}-painted-{labels}"


def _escape_path(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name
