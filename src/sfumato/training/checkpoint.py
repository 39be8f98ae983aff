"""A run's checkpoint: one file, replaced atomically, with all the state that resuming needs."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sfumato.errors import SfumatoError
from sfumato.media.atomic_write import atomic_write
from sfumato.training.migrations import migrate_checkpoint

FORMAT = 2
# Prefixes of the keys that may change when a run resumes. The autoencoder is compared by its weights.
MUTABLE_KEYS = (
    "train.steps",
    "train.save_minutes",
    "train.micro_batch_size",
    "train.finetune_crop_count",
    "model.defaults.",
    "autoencoder",
)


@dataclass
class TrainState:
    settings: dict[str, Any]  # the recipe by dotted keys, and the identities of its encoders
    network: nn.Module
    ema: nn.Module
    optimizers: list[torch.optim.Optimizer]
    step: int = 0
    seconds: float = 0.0

    def save_checkpoint(self, path: Path) -> None:
        checkpoint = {"format": FORMAT, "settings": self.settings, "step": self.step, "seconds": self.seconds}
        checkpoint |= {"network": self.network.state_dict(), "ema": self.ema.state_dict()}
        checkpoint |= {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}
        try:
            with atomic_write(path) as file:
                torch.save(checkpoint, file)
        except (SfumatoError, RuntimeError) as error:  # PyTorch's writer hides the OSError
            raise SfumatoError(f"cannot write {path}: is the disk full? Any earlier checkpoint is unchanged") from error

    def restore_checkpoint(self, checkpoint: dict[str, Any], path: Path) -> None:
        """Load `checkpoint`, the contents of `path`."""
        try:
            self.network.load_state_dict(checkpoint["network"])
            self.ema.load_state_dict(checkpoint["ema"])
            for optimizer, state in zip(self.optimizers, checkpoint["optimizers"], strict=True):
                optimizer.load_state_dict(state)
        except (RuntimeError, ValueError) as error:
            raise SfumatoError(f"{path} has other layers: start a new run with --from {path.parent}") from error
        self.step, self.seconds = checkpoint["step"], checkpoint["seconds"]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the contents of `path` in the current format."""
    try:
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        version = int(checkpoint["format"])
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, TypeError) as error:
        raise SfumatoError(f"{path} is damaged: start a new run with --from {path.parent}") from error
    if version > FORMAT:
        raise SfumatoError(f"{path} has checkpoint format {version}, newer than {FORMAT}: upgrade Sfumato")
    return migrate_checkpoint(checkpoint, path.parent) if version == 1 else checkpoint


def check_same_settings(stored: dict[str, Any], current: dict[str, Any], run_directory: Path) -> None:
    """Refuse to resume with other settings. A stored key that `current` lacks is a difference too."""
    for key, value in stored.items():
        if key.startswith(MUTABLE_KEYS) or (key in current and current[key] == value):
            continue
        if key in ("encoders", "latent_space") and "autoencoder" in current:
            raise SfumatoError(
                f"{run_directory} was started with another autoencoder: add --set autoencoder={run_directory}"
            )
        raise SfumatoError(
            f"{run_directory} was started with {key} = {value}, not {current.get(key, 'unset')}: "
            "repeat its command to resume it, or choose another output directory"
        )
