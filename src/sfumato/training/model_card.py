"""The model card that a run writes beside its weights."""

from pathlib import Path
from typing import Any

from sfumato.data.prepare import Datasets
from sfumato.device import Runtime
from sfumato.training.checkpoint import TrainState
from sfumato.training.optimizers import split_parameters
from sfumato.training.task import Metrics

PATH_KEYS = ("autoencoder", "teacher", "base_model", "model.text.encoder")  # omitted if they name a local path


def format_model_card(
    recipe: dict[str, Any], datasets: Datasets, runtime: Runtime, state: TrainState, validation: Metrics
) -> str:
    """Return the card as Markdown. `recipe` has dotted keys."""
    parameter_count = sum(parameter.numel() for parameter in split_parameters(state.network)[0])
    precision = str(runtime.dtype).removeprefix("torch.")
    public = {key: value for key, value in recipe.items() if not (key in PATH_KEYS and Path(str(value)).exists())}
    lines = [
        f"# Sfumato {recipe['task']} model",
        "",
        f"{parameter_count:,} parameters, trained for {state.step:,} steps of {recipe['train.batch_size']} samples "
        f"in {state.seconds / 60:.1f} minutes ({runtime.device.type}, {precision}).",
        "",
        *(f"- {role.capitalize()}: {x.image_count:,} images, {x.row_count:,} crops." for role, x in datasets.items()),
        *(f"- Validation loss, {name}: {value:.4f}." for name, value in validation.items()),
        *["- It started from another model's weights, whose terms also apply."] * state.settings["fine_tuning"],
        "",
        "Before you publish this model, state the source and the terms of those images.",
        "",
        "| Setting | Value |",
        "|---|---|",
        *(f"| `{key}` | {value} |" for key, value in public.items()),
    ]
    return "\n".join(lines) + "\n"
