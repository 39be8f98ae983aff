"""Tiled evaluation of a local function, in bounded memory and with the untiled result."""

import itertools
import math
from collections.abc import Callable, Sequence

from torch import Tensor

from sfumato.progress import ProgressCallback, ignore_progress


def apply_tiled(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    alignment: int,
    receptive_field_radius: int | None,
    tile_size: int,
    progress: ProgressCallback = ignore_progress,
) -> list[Tensor]:
    """Return `function(*inputs)`. All inputs and outputs cover the same image, each at its own scale.

    The three sizes are in positions of the first input.

    Args:
        alignment: tile borders fall on multiples of this.
        receptive_field_radius: no output depends on an input farther away. None disables tiling.
        tile_size: an input of more than `tile_size` squared positions is split into tiles of at most this side.
    """
    sides = inputs[0].shape[-2:]
    if receptive_field_radius is None or math.prod(sides) <= tile_size**2:
        outputs = list(function(*inputs))
        progress(1)
        return outputs
    margin, outputs = math.ceil(receptive_field_radius / alignment) * alignment, []
    for core in itertools.product(*(_split_axis(side, alignment, tile_size) for side in sides)):
        padded = [
            (max(0, start - margin), min(side, end + margin)) for (start, end), side in zip(core, sides, strict=True)
        ]
        inner = [(start - origin, end - origin) for (start, end), (origin, _) in zip(core, padded, strict=True)]
        lengths = [end - start for start, end in padded]
        for index, tile in enumerate(function(*(_crop_tile(x, padded, sides) for x in inputs))):
            if index == len(outputs):
                height, width = (
                    side * actual // length for side, actual, length in zip(sides, tile.shape[2:], lengths, strict=True)
                )
                outputs.append(tile.new_empty(len(tile), height, width, tile.shape[1]).permute(0, 3, 1, 2))
            _crop_tile(outputs[index], core, sides).copy_(_crop_tile(tile, inner, lengths))
        progress(math.prod((end - start) / side for (start, end), side in zip(core, sides, strict=True)))
    return outputs


def _split_axis(side: int, alignment: int, tile_size: int) -> list[tuple[int, int]]:
    count = math.ceil(side / tile_size)
    return list(itertools.pairwise([*(side // alignment * index // count * alignment for index in range(count)), side]))


def _crop_tile(x: Tensor, spans: Sequence[tuple[int, int]], sides: Sequence[int]) -> Tensor:
    """Return the part of `x` that `spans` cover, where the whole of `x` covers `sides`."""
    rows, columns = (
        slice(start * length // side, end * length // side)
        for (start, end), side, length in zip(spans, sides, x.shape[-2:], strict=True)
    )
    return x[..., rows, columns]
