"""The entry points of `sfumato prepare` and `sfumato train`."""

import functools
import json
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
from accelerate import Accelerator
from torch import distributed

from sfumato.data.prepare import Datasets, DatasetSpec, prepare_datasets
from sfumato.device import Runtime
from sfumato.encoders.autoencoders import hash_encoder_weights
from sfumato.errors import SfumatoError
from sfumato.training.checkpoint import check_same_settings, read_checkpoint
from sfumato.training.config import Recipe, TrainConfig, flatten_table
from sfumato.training.loop import Budget, Trainer
from sfumato.training.model_card import format_model_card
from sfumato.training.run_directory import RunWriter, lock_run_directory
from sfumato.training.tasks import build_task

PREPARE_TIMEOUT = timedelta(days=14)


def prepare_cache(
    recipe: Recipe,
    data: Path,
    cache: Path,
    photos: Path | None = None,
    device: str | None = None,
    validation: Path | None = None,
) -> Datasets:
    """Compute the entries that `recipe` trains on and that `cache` lacks, and return the datasets by role."""
    if not recipe.train.cache:
        raise SfumatoError("this recipe has train.cache=false: pass --set train.cache=true to cache fixed crops")
    specs = build_task(recipe, Runtime.from_device(device)).dataset_specs
    return _prepare_datasets(specs, recipe.train, cache, paintings=data, photos=photos, validation=validation)


def train_model(
    recipe: Recipe,
    data: Path,
    run_directory: Path,
    *,
    photos: Path | None = None,
    validation: Path | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    initial_model: str | None = None,
    device: str | None = None,
) -> Path:
    """Start or resume the run in `run_directory`, and return its model directory.

    Args:
        data: a directory of paintings, or a cache.
        steps, minutes: the total budget. The default is `recipe.train.steps`.
        initial_model: the model to fine-tune. A resumed run ignores it.
    """
    budget, config = _build_budget(recipe, steps, minutes), recipe.train
    accelerator, runtime = _build_accelerator(Runtime.from_device(device), config.batch_size)
    path = run_directory / "checkpoint.pt"
    with lock_run_directory(run_directory, accelerator.is_main_process):
        checkpoint = read_checkpoint(path) if path.exists() else None
        task = build_task(recipe, runtime)
        fine_tuning = checkpoint["settings"]["fine_tuning"] if checkpoint else bool(initial_model)
        paintings = task.dataset_specs["paintings"]._replace(min_row_count=fine_tuning * config.finetune_crop_count)
        values = flatten_table(json.loads(msgspec.json.encode(recipe)))
        settings = values | {"encoders": [column.filename for column in paintings.columns], "fine_tuning": fine_tuning}
        if autoencoder := getattr(task, "autoencoder", None):
            settings["latent_space"] = hash_encoder_weights(autoencoder)
        if checkpoint:
            check_same_settings(checkpoint["settings"], settings, run_directory)
        with _run_main_process_first(accelerator):
            specs, cache = task.dataset_specs | {"paintings": paintings}, run_directory / "cache"
            datasets = _prepare_datasets(specs, config, cache, paintings=data, photos=photos, validation=validation)
        trainer = Trainer(task, datasets, config, accelerator, runtime)
        state = trainer.build_state(settings, None if checkpoint else initial_model)
        if checkpoint:
            state.restore_checkpoint(checkpoint, path)
        del checkpoint  # as large as the network and its optimisers
        format_card = functools.partial(format_model_card, values, datasets, runtime)
        writer = RunWriter(run_directory, task, datasets, format_card, state) if accelerator.is_main_process else None
        with closing(writer) if writer else nullcontext():
            trainer.run_training(state, budget, writer)
    if accelerator.num_processes > 1:
        accelerator.wait_for_everyone()
        accelerator.free_memory()  # the threads of a wrapped network would abort the process at exit
        accelerator.end_training()
    return run_directory / "model"


def _prepare_datasets(
    specs: dict[str, DatasetSpec], config: TrainConfig, cache: Path, **directories: Path | None
) -> Datasets:
    given = {role: directory for role, directory in directories.items() if directory}
    return prepare_datasets(specs, given, cache if config.cache else None, config.seed, config.balance_column)


@contextmanager
def _run_main_process_first(accelerator: Accelerator) -> Iterator[None]:
    """The other processes wait in a group of their own, because NCCL's default group times out after 10 minutes."""
    if accelerator.num_processes == 1:
        yield
        return
    group: Any = distributed.new_group(timeout=PREPARE_TIMEOUT, backend="gloo")
    if not accelerator.is_main_process:
        distributed.barrier(group)
    yield
    if accelerator.is_main_process:
        distributed.barrier(group)
    distributed.barrier(group)  # the other processes hash the images too


def _build_budget(recipe: Recipe, steps: int | None, minutes: float | None) -> Budget:
    if steps is not None and minutes is not None:
        raise SfumatoError("give --minutes or --steps, not both")
    for name, value in (("steps", steps), ("minutes", minutes)):
        if value is not None and not 0 < value < math.inf:
            raise SfumatoError(f"{name} must be above 0, got {value}")
    return Budget(minutes=minutes) if minutes else Budget(steps=steps or recipe.train.steps)


def _build_accelerator(runtime: Runtime, batch_size: int) -> tuple[Accelerator, Runtime]:
    """Under a launcher, each process gets its own device. A single process keeps that of `runtime`."""
    accelerator = Accelerator(cpu=runtime.device.type == "cpu", mixed_precision="no", device_placement=False)
    if batch_size % (process_count := accelerator.num_processes):
        raise SfumatoError(f"train.batch_size must be a multiple of the {process_count} processes, got {batch_size}")
    return accelerator, Runtime(accelerator.device, runtime.dtype) if process_count > 1 else runtime
