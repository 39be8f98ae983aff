"""The settings that every recipe has."""

import functools
from typing import Any, Literal

from sfumato.config import Config, NonNegativeFloat, NonNegativeInt, PositiveInt, UnitFloat
from sfumato.data.crops import CropConfig


class TrainConfig(Config, frozen=True):
    steps: PositiveInt  # the budget if the command gives none
    batch_size: PositiveInt  # over all processes
    learning_rate: NonNegativeFloat  # of AdamW
    micro_batch_size: PositiveInt = 64  # the limit for one pass; larger batches accumulate gradients
    muon_lr: NonNegativeFloat = 0.0  # above 0, Muon optimises the hidden matrices and kernels
    muon_lr_adjustment: Literal["original", "match_rms_adamw"] = "original"  # as in torch.optim.Muon
    betas: tuple[UnitFloat, UnitFloat] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    lr_decay_fraction: UnitFloat = 0.0  # the final fraction of the budget, over which the rates fall to 0
    max_grad_norm: NonNegativeFloat = 0.0  # 0 disables clipping
    ema_decay: UnitFloat = 0.999
    balance_column: str = ""  # a metadata column whose rarer values are sampled more often
    cache: bool = True  # if false, each sample is a new crop, and the encoders run on every batch
    finetune_lr_scale: NonNegativeFloat = 0.1  # multiplies the learning rates of a run with --from
    finetune_crop_count: NonNegativeInt = 3200  # such a run caches more crops of a small directory, up to this total
    save_minutes: NonNegativeFloat = 3.0
    seed: NonNegativeInt = 0


class Recipe(Config, tag_field="task", frozen=True):
    """The base of each task's recipe. A subclass sets `tag`, the value of the key `task`."""

    paintings: CropConfig
    train: TrainConfig


def flatten_table(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested tables by their dotted keys. An empty table is a value."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten_table(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
    return flat


def unflatten_table(flat: dict[str, Any]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        functools.reduce(lambda parent, child: parent.setdefault(child, {}), parents, table)[name] = value
    return table
