"""Selection of the device and the precision."""

import ctypes
import functools
import logging
import os
import platform
import warnings
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from sfumato.errors import SfumatoError
from sfumato.models.winograd import Winograd

ModuleT = TypeVar("ModuleT", bound=nn.Module)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    """The device on which networks run, and the dtype of their matrix products. Weights stay in float32."""

    device: torch.device
    dtype: torch.dtype = torch.float32

    @classmethod
    def from_device(cls, device: str | torch.device | None = None) -> "Runtime":
        """Return the runtime of `device`, or of the fastest usable one, in bfloat16 if the hardware supports it."""
        selected = _select_device(device)
        return cls(selected, torch.bfloat16 if _has_bfloat16(selected) else torch.float32)

    def move_module(self, module: ModuleT) -> ModuleT:
        """Move `module` to the device, channels last, with the fastest convolutions for that device."""
        if self.device.type == "cpu" and self.dtype == torch.float32:
            Winograd.convert_layers(module)
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    def move_tensor(self, images: Tensor) -> Tensor:
        """Move images or latents [B, C, H, W] to the device, channels last."""
        return images.to(self.device).contiguous(memory_format=torch.channels_last)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)


def configure_allocator(mmap_threshold: int | None = None) -> None:
    """Make glibc reuse freed memory, instead of unmapping each large tensor and faulting in new pages.

    Blocks above `mmap_threshold` bytes (default 1 GiB) are still unmapped, which bounds the peak.
    This changes the whole process, so the command line calls it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_arena_max = -1, -3, -8
        for option, value in (
            (m_trim_threshold, 1 << 30),
            (m_mmap_threshold, mmap_threshold or 1 << 30),
            (m_arena_max, 1),
        ):
            ctypes.CDLL(None).mallopt(option, value)


def _select_device(name: str | torch.device | None) -> torch.device:
    if str(name) == "cpu":
        return torch.device("cpu")
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name is None:
        # Plain "cuda" is this process's GPU, which under torchrun is not GPU 0.
        gpus = ["cuda" if index == 0 else f"cuda:{index}" for index in range(counts["cuda"])] + ["mps"] * counts["mps"]
        return torch.device(next(filter(_is_usable, gpus), "cpu"))
    kind, _, index = str(name).partition(":")
    if kind not in counts or (index and not index.isdecimal()):
        raise SfumatoError(f"unknown device {str(name)!r}: use cpu, cuda, cuda:N or mps")
    if int(index or 0) >= counts[kind]:
        raise SfumatoError(f"this machine has no device {str(name)!r}")
    device = torch.device(kind, int(index)) if index else torch.device(kind)
    if problem := _probe_device(str(device)):
        raise SfumatoError(f"torch cannot use the device {str(name)!r}: {problem}")
    return device


@functools.cache
def _is_usable(name: str) -> bool:
    """The cache makes the warning appear once in a process."""
    if problem := _probe_device(name):
        log.warning("Not using the device %s, which torch cannot start: %s", name, problem)
    return not problem


def _probe_device(name: str) -> str | None:
    """Run one kernel, and return the error if that fails: the driver or the GPU may be too old for this torch."""
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # a context on GPU 0 would take memory from rank 0
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=name).add(1).item()
    except Exception as error:  # initialization raises several unrelated types
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2"))
    return device.type == "cpu" and not capped and torch.cpu._is_avx512_bf16_supported()
