"""Random numbers with a stream for each sample, so that no draw depends on the batch, the process or the device."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from sfumato.errors import SfumatoError


def draw_seed(generator: object, seed: int | None) -> int | None:
    """Return a seed drawn from the keyword `generator`, or `seed` if there is no generator."""
    if generator is None:
        return seed
    if seed is not None or not isinstance(generator, torch.Generator):
        raise SfumatoError("generator must be a torch.Generator, and excludes seed")
    return int(torch.randint(2**31, (), generator=generator, device=generator.device))


class PerSampleGenerator:
    """A CPU generator for each sample of a batch. Every draw has the shape [samples, *shape]."""

    def __init__(self, seeds: Iterable[int]) -> None:
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    @classmethod
    def from_indices(cls, key: int, indices: Iterable[int]) -> "PerSampleGenerator":
        """Return generators that are independent of those of any other `key` or index."""
        return cls(int(np.random.SeedSequence([index, key]).generate_state(1)[0]) for index in indices)

    def uniform(self, *shape: int) -> Tensor:
        return torch.stack([torch.rand(shape, generator=generator) for generator in self._generators])

    def normal(self, *shape: int) -> Tensor:
        return torch.stack([torch.randn(shape, generator=generator) for generator in self._generators])

    def randint(self, high: int) -> Tensor:
        """Draw one integer in [0, `high`) for each sample."""
        return torch.stack([torch.randint(high, (), generator=generator) for generator in self._generators])
