"""The tasks of format 1, by recipe type."""

from sfumato.training.format1 import decoder, finisher, paint, style
from sfumato.training.tasks import TaskTable

FORMAT1_TASKS: TaskTable = {
    decoder.DecoderRecipe: decoder.DecoderTask,
    finisher.FinisherRecipe: finisher.FinisherTask,
    paint.PaintRecipe: paint.PaintTask,
    style.StyleRecipe: style.StyleTask,
}
