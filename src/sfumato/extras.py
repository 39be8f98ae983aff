"""The optional dependencies of pyproject.toml, and the error for one that is not installed."""

import importlib.util

from sfumato.errors import SfumatoError

EXTRA_MODULES = {
    "diffusers": ("diffusers",),
    "transformers": ("transformers", "sentencepiece"),
    "train": ("accelerate", "tensorboard"),
    "evaluate": ("sklearn", "timm", "torch_fidelity"),
    "heic": ("pillow_heif",),
    "onnx": ("onnx", "onnxscript"),
    "studio": ("gradio",),
    "video": ("av", "cv2"),
}


def has_extra(extra: str) -> bool:
    return all(map(importlib.util.find_spec, EXTRA_MODULES[extra]))


def require_extra(extra: str, feature: str) -> None:
    """Raise a `SfumatoError` with the install command of `extra`, unless it is installed. Nothing is imported."""
    if not has_extra(extra):
        raise SfumatoError(_describe_extra(extra, feature))


def describe_missing_module(error: ModuleNotFoundError) -> str:
    """Return the install command of the extra that provides the missing module, or else the error's own text."""
    extras = [extra for extra, modules in EXTRA_MODULES.items() if (error.name or "").partition(".")[0] in modules]
    return _describe_extra(extras[0], "this command") if extras else str(error)


def _describe_extra(extra: str, feature: str) -> str:
    return f'{feature} needs the {extra} extra: pip install "sfumato[{extra}]"'
