"""The interface between the training loop and a kind of model."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from sfumato.data.datasets import Columns
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.rng import PerSampleGenerator

Losses = dict[str, Tensor]  # weighted scalar terms by name; their sum is minimised
Metrics = dict[str, float]

VALIDATION_SAMPLE_COUNT = 256
VALIDATION_EPOCH_LIMIT = 8
VALIDATION_STEP = 2**31  # after every warm-up


@dataclass
class Batch:
    """A micro-batch: the same sample indices of each dataset."""

    datasets: Datasets
    indices: range
    loaded: dict[str, Columns]  # by role
    rng: PerSampleGenerator  # the only source of randomness that a task may use
    step: int

    @classmethod
    def load(cls, datasets: Datasets, indices: range, seed: int = 0, step: int = 0) -> "Batch":
        loaded = {role: dataset.load_samples(indices) for role, dataset in datasets.items()}
        return cls(datasets, indices, loaded, PerSampleGenerator.from_indices(seed, indices), step)

    def read_columns(self, role: str = "paintings", selection: Tensor | slice = slice(None)) -> Columns:
        """Return the columns of the dataset `role` on the CPU, for the samples in `selection`."""
        return self.datasets[role].encode_columns({name: x[selection] for name, x in self.loaded[role].items()})


class Task(Protocol):
    """A task that trains in latents also has the attribute `autoencoder`, which a resumed run must keep."""

    dataset_specs: dict[str, DatasetSpec]  # by role

    def build_network(self, datasets: Datasets, initial_model: str | None) -> Any:
        """Return the module to train, with the weights of `initial_model` if there is one."""

    def compute_losses(self, network: Any, batch: Batch) -> Losses:
        """Return the mean losses of `batch`, which must reach every trainable parameter. The task enters autocast."""

    def render_samples(self, network: Any, datasets: Datasets) -> Image.Image:
        """Return a contact sheet, from the same inputs on every call."""

    def export_model(self, network: Any, directory: Path, card: str) -> None:
        """Write the model directory."""


@torch.no_grad()
def compute_validation_losses(task: Task, network: Any, datasets: Datasets, batch_size: int) -> Metrics:
    """Return the losses on the dataset `validation`, with the same samples and noise on every call."""
    required = {role: datasets[role] for role, spec in task.dataset_specs.items() if spec.required}
    datasets, totals = required | {"paintings": datasets["validation"]}, defaultdict[str, float](float)
    indices = range(min(VALIDATION_SAMPLE_COUNT, VALIDATION_EPOCH_LIMIT * datasets["paintings"].row_count))
    for chunk in (indices[start : start + batch_size] for start in indices[::batch_size]):
        for name, loss in task.compute_losses(network, Batch.load(datasets, chunk, step=VALIDATION_STEP)).items():
            totals[name] += loss.item() * len(chunk) / len(indices)
    return dict(totals)
