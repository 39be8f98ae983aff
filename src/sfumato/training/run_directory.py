"""The directory of a training run.

RUN/model/         the result: the moving average of the weights, as a model directory
RUN/checkpoint.pt  the state that resuming needs
RUN/samples/       a contact sheet from each save
RUN/log.jsonl      a line from each save
RUN/tensorboard/   the losses of every step, and the contact sheets
RUN/cache/         crops, latents and features, unless a cache was given
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from sfumato.data.prepare import Datasets
from sfumato.errors import SfumatoError
from sfumato.media.atomic_write import remove_partial_files
from sfumato.media.writing import write_image
from sfumato.training.checkpoint import TrainState
from sfumato.training.task import Metrics, Task, compute_validation_losses

MAX_VALIDATION_BATCH_SIZE = 16


@contextmanager
def lock_run_directory(directory: Path, is_main_process: bool) -> Iterator[None]:
    """Exclude other runs from `directory`, and refuse to overwrite a model that has no checkpoint."""
    if (directory / "model" / "config.json").exists() and not (directory / "checkpoint.pt").exists():
        raise SfumatoError(f"{directory} holds a model but no checkpoint: start a new run with --from {directory}")
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".lock")
    try:
        if is_main_process:
            lock.acquire(blocking=False)
            remove_partial_files(directory, directory / "model", directory / "samples")
    except filelock.Timeout as error:
        raise SfumatoError(f"another run is using {directory}") from error
    try:
        yield
    finally:
        lock.release()


class RunWriter:
    """Writes the run directory. Only the main process has one."""

    def __init__(
        self,
        directory: Path,
        task: Task,
        datasets: Datasets,
        format_card: Callable[[TrainState, Metrics], str],
        state: TrainState,
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.directory, self.task, self.datasets, self.format_card = directory, task, datasets, format_card
        self._tensorboard: Any = SummaryWriter(str(directory / "tensorboard"), purge_step=state.step + 1)
        self._history: list[Metrics] = []
        if not state.step and "validation" in datasets:
            self._write_log(state, self._run_validation(state), {})

    def record_step(self, state: TrainState, losses: Metrics) -> None:
        self._history.append(losses)
        for name, value in losses.items():
            self._tensorboard.add_scalar(f"training/{name}", value, state.step)

    def save_run(self, state: TrainState) -> None:
        """Write the checkpoint, the model, a contact sheet and a line of the log."""
        state.save_checkpoint(self.directory / "checkpoint.pt")
        validation, history, self._history = self._run_validation(state), self._history, []
        self.task.export_model(state.ema, self.directory / "model", self.format_card(state, validation))
        with torch.no_grad():
            sheet = self.task.render_samples(state.ema, self.datasets)
        write_image(sheet, self.directory / "samples" / f"{state.step:07}.jpg", overwrite=True)
        if history:
            self._tensorboard.add_image("samples", np.asarray(sheet), state.step, dataformats="HWC")
            means = {name: float(np.mean([step[name] for step in history if name in step])) for name in history[-1]}
            self._write_log(state, validation, means)

    def close(self) -> None:
        self._tensorboard.close()

    def _run_validation(self, state: TrainState) -> Metrics:
        if "validation" not in self.datasets:
            return {}
        batch_size = min(MAX_VALIDATION_BATCH_SIZE, state.settings["train.batch_size"])
        return compute_validation_losses(self.task, state.ema, self.datasets, batch_size)

    def _write_log(self, state: TrainState, validation: Metrics, means: Metrics) -> None:
        for name, value in validation.items():
            self._tensorboard.add_scalar(f"validation/{name}", value, state.step)
        self._tensorboard.flush()
        line = {"step": state.step, "seconds": round(state.seconds), **means}
        with (self.directory / "log.jsonl").open("a") as log:
            print(json.dumps(line | ({"validation": validation} if validation else {})), file=log)
