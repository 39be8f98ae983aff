"""Migration of recipes and checkpoints from Sfumato 0.6.0 and earlier (format 1)."""

from pathlib import Path
from typing import Any

import msgspec

from sfumato.data.crops import CropConfig
from sfumato.data.migrations import RENAMED_CROP_KEYS
from sfumato.errors import SfumatoError
from sfumato.storage.migrations import DISABLED_FILTERS, RENAMED_STYLE_KEYS
from sfumato.training.config import TrainConfig, flatten_table, unflatten_table

RENAMED_KEYS = {
    "train.batch": "train.batch_size",
    "train.micro_batch": "train.micro_batch_size",
    "train.muon_rate": "train.muon_lr",
    "train.decay_share": "train.lr_decay_fraction",
    "train.clip": "train.max_grad_norm",
    "train.ema": "train.ema_decay",
    "train.balance": "train.balance_column",
    "train.finetune_rate": "train.finetune_lr_scale",
    "train.finetune_views": "train.finetune_crop_count",
    "captions.wordings": "captions.variant_count",
    "most_augmentation": "max_augmentation",
    "stylizer": "teacher",
    "painter": "base_model",
    "teaching": "loss",
    "teaching.shallow": "loss.late_dropout",
    "teaching.alignment": "loss.repa_weight",
    "teaching.motif": "loss.motif_weight",
    **{f"teaching.{key}": f"loss.{key}" for key in ("text_dropout", "text_noise")},
    "aims": "loss",
    "aims.vigour": "loss.gradient_energy",
    "aims.together": "loss.group_size",
    **{f"aims.{key}": f"loss.{key}" for key in ("content", "style", "draft", "grid")},
    "polish": "loss",
    "polish.pool": "loss.latent_count",
    "polish.amount": "loss.export_fraction",
    **{f"polish.{key}": f"loss.{key}" for key in ("anchor", "grid")},
    **{f"{role}.{old}": f"{role}.{new}" for role in ("paintings", "photos") for old, new in RENAMED_CROP_KEYS.items()},
    **{f"model.{old}": f"model.{new}" for old, new in RENAMED_STYLE_KEYS.items()},
}
WIDTHS_KEY = "model.denoiser.widths"
FORMAT1_SUFFIX = "-format1"  # of the key `task`, for the tasks in training/format1
# (task, model.kind, model.denoiser.kind) in the recipes of those tasks that Sfumato 0.6.0 wrote
FORMAT1_KINDS = (("style", None, "local"), ("paint", "latent", None), ("finisher", None, None), ("decoder", None, None))


def migrate_recipe(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the `table` of the TOML file `path` with current keys. Raises if it trains a retired network."""
    flat = flatten_table(table)
    if replacement := find_replacement_recipe(flat):
        raise SfumatoError(f"{path} trains a retired network: start from a copy of the recipe {replacement!r}")
    return unflatten_table(migrate_keys(flat))


def migrate_checkpoint(checkpoint: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return a checkpoint of format 1 in format 2. Raises if it is that of a retired network."""
    if replacement := find_replacement_recipe(checkpoint["settings"]):
        model = run_directory / "model"
        state = f"its trained model is {model}, which still opens"
        if not (model / "config.json").is_file():
            state = f"{model} is missing, and repeating the run's command with its own Sfumato version exports it"
        raise SfumatoError(
            f"{run_directory} trained a retired network, so it cannot resume: {state}. "
            f"To train the current network, run the recipe {replacement!r} with another output directory"
        )
    # A key that the old version lacked had the effect of its default, so the resume check compares that.
    defaults = msgspec.to_builtins({"train": TrainConfig(1, 1, 0), "paintings": CropConfig(1)})
    settings = flatten_table(defaults) | {"fine_tuning": False} | migrate_keys(checkpoint["settings"])
    network, ema, *optimizers = checkpoint.pop("parts")
    return checkpoint | {"format": 2, "settings": settings, "network": network, "ema": ema, "optimizers": optimizers}


def find_replacement_recipe(flat: dict[str, Any]) -> str | None:
    """Return the recipe that replaces the one with the settings `flat`, or None if that is not retired."""
    return "autoencoder" if (flat.get("task"), flat.get("model.kind")) == ("autoencoder", "tiny") else None


def migrate_keys(flat: dict[str, Any]) -> dict[str, Any]:
    """Rename the dotted keys of `flat`, and drop the settings of removed filters that are disabled."""
    if (flat.get("task"), flat.get("model.kind"), flat.get("model.denoiser.kind")) in FORMAT1_KINDS:
        flat = flat | {"task": flat["task"] + FORMAT1_SUFFIX}
    if str(flat.get("task")).endswith(FORMAT1_SUFFIX):  # the table `model` has the keys of its config.json
        return {key if key.startswith("model.") else RENAMED_KEYS.get(key, key): value for key, value in flat.items()}
    disabled = [(f"model.defaults.{key}", value) for key, value in DISABLED_FILTERS.items()]
    migrated = {RENAMED_KEYS.get(key, key): value for key, value in flat.items() if (key, value) not in disabled}
    if (flat.get("task"), flat.get("model.denoiser.kind")) == ("style", "artfusion"):
        migrated["task"] = "artfusion"
    if migrated.get("task") == "style" and isinstance(widths := flat.get(WIDTHS_KEY), list) and len(widths) == 2:
        migrated[WIDTHS_KEY] = [*widths, widths[1]]  # the retired denoiser had two levels
    return migrated
