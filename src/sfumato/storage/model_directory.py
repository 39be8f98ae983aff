"""The model directory: `config.json` with a format version, `*.safetensors` in float16, and a model card."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from torch.overrides import TorchFunctionMode

from sfumato.config import Config, check_format_version, parse_config
from sfumato.errors import SfumatoError
from sfumato.hub import download_file, restrict_to_cache
from sfumato.media.atomic_write import write_bytes

FORMAT = 2
BUNDLED = Path(__file__).parents[1] / "assets" / "weights"

ModelSource = str | os.PathLike[str]
C = TypeVar("C")
N = TypeVar("N", bound=nn.Module)


@dataclass(frozen=True)
class HubModel(os.PathLike[str]):
    """A model on the hub, pinned to one commit. Each file is downloaded on first use."""

    repository: str
    commit: str
    local_files_only: bool

    def __fspath__(self) -> str:
        return self.repository

    __str__ = __fspath__


def list_bundled_models() -> list[str]:
    return sorted(path.parent.name for path in BUNDLED.glob("*/config.json"))


def resolve_model(source: ModelSource, revision: str | None = None, local_files_only: bool = False) -> ModelSource:
    """Pin a hub id to the commit of `revision` (a branch, a tag or a commit). Return any other `source` unchanged."""
    if not _find_directory(source):
        with restrict_to_cache(local_files_only):
            commit = locate_file(source, "config.json", revision).parent.name
        return HubModel(os.fspath(source), commit, local_files_only)
    if revision is not None:
        raise SfumatoError(f"revision={revision!r} applies only to a hub id, but {source} is a local model")
    return source


def locate_file(source: ModelSource, filename: str, revision: str | None = None) -> Path:
    """Return a file of the model that `source` names: a model directory, a run, a bundled name or a hub id."""
    name, description = os.fspath(source), "the model" if filename.endswith(".safetensors") else None
    if isinstance(source, HubModel):
        with restrict_to_cache(source.local_files_only):
            return download_file(name, filename, description, source.commit)
    if directory := _find_directory(source):
        return directory / filename
    if isinstance(source, str) and name.count("/") == 1 and name[0].isalnum() and not Path(name).parent.exists():
        try:
            return download_file(name, filename, description, revision)
        except SfumatoError as error:
            raise SfumatoError(f"no model directory {name!r}, and {error}") from error
    bundled = ", ".join(list_bundled_models())
    raise SfumatoError(f"no model {name!r}: give a directory with a config.json, a hub id, or one of: {bundled}")


def _find_directory(source: ModelSource) -> Path | None:
    name = os.fspath(source)
    candidates = (Path(name), Path(name) / "model", *([BUNDLED / name] if name in list_bundled_models() else []))
    return next((directory for directory in candidates if (directory / "config.json").is_file()), None)


def read_settings(source: ModelSource) -> dict[str, Any]:
    """Return the whole config.json of `source`, unvalidated."""
    path = locate_file(source, "config.json")
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict)
    except msgspec.DecodeError as error:
        raise SfumatoError(f"{path} is damaged: {error}") from error


def read_config(source: ModelSource, task: str, kind: type[C]) -> C:
    """Return the `model` table of `source`'s config.json, which must be for `task`."""
    values = read_settings(source)
    if "format" not in values:
        raise SfumatoError(f"{source} is not a Sfumato model: its config.json has no format version")
    check_format_version(values["format"], FORMAT, source, "model")
    if values.get("task") != task:
        raise SfumatoError(f"{source} is a model for the task {values.get('task')!r}, not {task!r}")
    return parse_config(values.get("model"), kind, f"the config.json of {source}")


def locate_weights(source: ModelSource, name: str) -> Path:
    """Return the path of the network `name`. The table `shared` of config.json maps names to bundled models."""
    owner = read_settings(source).get("shared", {}).get(name)
    return locate_file(BUNDLED / owner if owner in list_bundled_models() else source, f"{name}.safetensors")


def read_weights(source: ModelSource, name: str, network: nn.Module) -> None:
    """Load the weights `name` into `network`. A tensor with a `.scale` partner is int8 per output channel."""
    path = locate_weights(source, name)
    try:
        tensors = load_file(path)
        for key in [key for key, value in tensors.items() if value.dtype == torch.int8]:
            tensors[key] = tensors[key] * tensors.pop(f"{key}.scale")
        network.load_state_dict(tensors)
    except FileNotFoundError as error:
        raise SfumatoError(f"{path} is missing from the model") from error
    except (SafetensorError, KeyError) as error:
        raise SfumatoError(f"{path} is damaged: {error}") from error
    except RuntimeError as error:
        raise SfumatoError(
            f"{path} does not fit the network's settings: {str(error).splitlines()[1].strip()}"
        ) from error


def load_network(source: ModelSource, name: str, build: Callable[[], N]) -> N:
    """Build a network, load the weights `name` and freeze it. The global random state is unchanged."""
    with torch.random.fork_rng([]), _SkipInitialization():
        network = build()
    read_weights(source, name, network)
    return network.requires_grad_(False).eval()


class _SkipInitialization(TorchFunctionMode):
    """Skips the default initialiser of convolutions and linear layers, which takes longer than reading the file."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is nn.init.kaiming_uniform_ else func(*args, **(kwargs or {}))


def write_model(directory: Path, task: str, config: Config, networks: Mapping[str, nn.Module], card: str) -> None:
    """Write a model directory, with each of `networks` in float16 under its key."""
    for name, network in networks.items():
        weights = {
            key: (value.half() if value.is_floating_point() else value).cpu().contiguous()
            for key, value in network.state_dict().items()
        }
        write_bytes(directory / f"{name}.safetensors", save(weights))
    write_bytes(directory / "README.md", card.encode())
    values = msgspec.json.encode({"format": FORMAT, "task": task, "model": config})
    write_bytes(directory / "config.json", msgspec.json.format(values) + b"\n")
