"""The training loop of every task."""

import collections
import copy
import itertools
import math
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from tqdm import tqdm

from sfumato.data.prepare import Datasets
from sfumato.device import Runtime
from sfumato.errors import SfumatoError
from sfumato.training.checkpoint import TrainState
from sfumato.training.config import TrainConfig
from sfumato.training.optimizers import build_optimizers, compute_lr_scale, split_parameters, update_ema
from sfumato.training.run_directory import RunWriter
from sfumato.training.task import Batch, Losses, Metrics, Task

PREFETCH_STEPS = 4  # each is loaded by its own thread
DISCRIMINATOR_MAX_GRAD_NORM = 5.0


@dataclass(frozen=True)
class Budget:
    """The total length of a run, including the time before it was resumed."""

    steps: int | None = None
    minutes: float | None = None

    def get_progress(self, state: TrainState) -> float:
        return state.step / self.steps if self.steps else state.seconds / (60 * (self.minutes or 1))


class Objective(nn.Module):
    """A task's losses as one forward pass, which is what DistributedDataParallel wraps."""

    def __init__(self, task: Task, network: nn.Module) -> None:
        super().__init__()
        self.task, self.network = task, network

    def forward(self, batch: Batch) -> Losses:
        return self.task.compute_losses(self.network, batch)


@dataclass
class Trainer:
    task: Task
    datasets: Datasets
    config: TrainConfig
    accelerator: Accelerator
    runtime: Runtime

    def build_state(self, settings: dict[str, Any], initial_model: str | None) -> TrainState:
        torch.manual_seed(self.config.seed)
        network = self.runtime.move_module(self.task.build_network(self.datasets, initial_model))
        ema = copy.deepcopy(network).requires_grad_(False)
        return TrainState(settings, network, ema, build_optimizers(network, self.config))

    def run_training(self, state: TrainState, budget: Budget, writer: RunWriter | None) -> None:
        """Train until `budget` is spent. Only the main process has a `writer`."""
        objective = self.accelerator.prepare_model(Objective(self.task, state.network))
        start_time, saved_seconds = time.monotonic() - state.seconds, state.seconds
        bar_format = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        progress = budget.get_progress(state)
        bar = tqdm(total=1.0, initial=min(progress, 1), bar_format=bar_format, disable=None if writer else True)
        with bar, closing(self._prefetch_batches(state.step)) as batches:
            while progress < 1:
                losses = self._run_step(state, objective, next(batches), progress)
                seconds = torch.tensor(time.monotonic() - start_time, device=self.runtime.device)
                state.seconds = float(self.accelerator.reduce(seconds, "mean"))  # all processes stop at the same step
                progress = budget.get_progress(state)
                bar.set_postfix_str(f"step {state.step}, loss {sum(losses.values()):.3f}", refresh=False)
                bar.update(min(progress, 1) - bar.n)
                if writer:
                    writer.record_step(state, losses)
                    if progress < 1 and state.seconds - saved_seconds >= 60 * self.config.save_minutes:
                        writer.save_run(state)
                        saved_seconds = state.seconds
        if writer:
            writer.save_run(state)

    def _run_step(self, state: TrainState, objective: nn.Module, batches: list[Batch], progress: float) -> Metrics:
        config, accelerator, totals = self.config, self.accelerator, Losses()
        for batch in batches:
            with nullcontext() if batch is batches[-1] else accelerator.no_sync(objective):
                losses, weight = objective(batch), len(batch.indices) * accelerator.num_processes / config.batch_size
                accelerator.backward(sum(losses.values()) * weight)
            totals = {name: totals.get(name, 0) + loss.detach().float() * weight for name, loss in losses.items()}
        limits = config.max_grad_norm or math.inf, DISCRIMINATOR_MAX_GRAD_NORM
        for parameters, limit in zip(split_parameters(state.network), limits, strict=True):
            if parameters and not nn.utils.clip_grad_norm_(parameters, limit).isfinite():
                raise SfumatoError(f"training diverged at step {state.step + 1}; the last checkpoint is unchanged")
        lr_scale = compute_lr_scale(config, state.step, progress)
        lr_scale *= config.finetune_lr_scale if state.settings["fine_tuning"] else 1
        for optimizer in state.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * (1 if group.get("constant_lr") else lr_scale)
            optimizer.step()
            optimizer.zero_grad()
        state.step += 1
        update_ema(state.ema, state.network, config.ema_decay, state.step)
        return dict(zip(totals, accelerator.reduce(torch.stack([*totals.values()]), "mean").tolist(), strict=True))

    def _prefetch_batches(self, first_step: int) -> Generator[list[Batch]]:
        """Yield the micro-batches of each step, while background threads load those of the next steps."""
        with ThreadPoolExecutor(PREFETCH_STEPS) as executor:
            futures = (executor.submit(self._load_batches, step) for step in itertools.count(first_step))
            pending = collections.deque(itertools.islice(futures, PREFETCH_STEPS))
            for future in futures:
                pending.append(future)
                yield pending.popleft().result()

    def _load_batches(self, step: int) -> list[Batch]:
        """Return this process's part of the batch of `step`, in micro-batches."""
        config, count = self.config, self.config.batch_size // self.accelerator.num_processes
        start, size = step * config.batch_size + self.accelerator.process_index * count, config.micro_batch_size
        datasets = {role: dataset for role, dataset in self.datasets.items() if role != "validation"}
        indices = range(start, start + count)
        return [Batch.load(datasets, indices[i : i + size], config.seed, step) for i in range(0, count, size)]
