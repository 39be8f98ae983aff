"""One module per kind of model, with its recipe and its task. To add one, list it in `TASKS`."""

from collections.abc import Callable
from typing import Any

from sfumato.device import Runtime
from sfumato.training.config import Recipe
from sfumato.training.migrations import FORMAT1_SUFFIX
from sfumato.training.task import Task
from sfumato.training.tasks import artfusion, autoencoder, cascade, one_step, paint, style, super_resolution

TaskTable = dict[type[Recipe], Callable[[Any, Runtime], Task]]
TASKS: TaskTable = {
    artfusion.ArtFusionRecipe: artfusion.ArtFusionTask,
    autoencoder.AutoencoderRecipe: autoencoder.AutoencoderTask,
    cascade.CascadeRecipe: cascade.CascadeTask,
    one_step.OneStepRecipe: one_step.OneStepTask,
    paint.PaintRecipe: paint.PaintTask,
    style.StyleRecipe: style.StyleTask,
    super_resolution.SuperResolutionRecipe: super_resolution.SuperResolutionTask,
}


def load_task_table(tag: object) -> TaskTable:
    """Return the table for a recipe whose key `task` is `tag`. The tasks of format 1 are imported on demand."""
    if str(tag).endswith(FORMAT1_SUFFIX):
        from sfumato.training.format1.tasks import FORMAT1_TASKS

        return FORMAT1_TASKS
    return TASKS


def build_task(recipe: Recipe, runtime: Runtime) -> Task:
    return load_task_table(recipe.__struct_config__.tag)[type(recipe)](recipe, runtime)
