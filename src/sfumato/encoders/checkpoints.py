"""Reads third-party checkpoints without running any code that they hold."""

import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from sfumato.errors import SfumatoError


class _Placeholder:
    """Replaces a pickled class or function that PyTorch does not allow, such as a Lightning callback."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _DictPlaceholder:
    """Replaces a subclass of dict. PyTorch's restricted unpickler sets items only on the standard mappings."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors or PyTorch file, at the top level or under Lightning's `state_dict`."""
    if not path.is_file():
        raise SfumatoError(f"{path}: no such file")
    stored: Any
    try:
        if path.suffix == ".safetensors":
            stored = load_file(path)
        else:
            is_zip = zipfile.is_zipfile(path)
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
            stubs: list[Any] = [
                (_DictPlaceholder if name.lower().endswith("dict") else _Placeholder, name) for name in names
            ]
            with torch.serialization.safe_globals(stubs):
                stored = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # unpickling raises many types for damaged data
        raise SfumatoError(f"{path} is damaged, or is not a checkpoint of plain tensors") from error
    stored = stored.get("state_dict", stored) if isinstance(stored, dict) else {}
    items = stored.items() if isinstance(stored, dict) else ()
    return {name: tensor for name, tensor in items if isinstance(tensor, Tensor)}
