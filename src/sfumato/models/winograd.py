"""Wide 3 x 3 convolutions in a quarter of the multiplications: F(4 x 4, 3 x 3) of Lavin and Gray (2016).

PyTorch has none for x86 processors. The rounding error is larger than a direct convolution's, so it needs float32.
The tile transforms are sparse matrices over positions, so that one kernel pads, gathers and sums.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILE, INPUT_TILE = 4, 6  # the side of an output tile and of its input
POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # with infinity; less rounding error than the usual 0, ±1 and ±2
MIN_CHANNELS = 48  # below this, the transforms cost more than they save
MIN_TILES = 12  # below this, reading the larger kernels costs more than it saves
CHUNK_SIZE = 1 << 20  # values per transform, so that they stay in the CPU cache


class Winograd(nn.Conv2d):
    """While its weights are frozen, it caches their transform, which is four times as large."""

    _kernel_cache: dict[bool, tuple[object, Tensor]]

    @classmethod
    def convert_layers(cls, network: nn.Module) -> None:
        """Convert, in place, each convolution of `network` that this algorithm makes faster."""
        for layer in network.modules():
            if type(layer) is nn.Conv2d and min(layer.weight.shape[:2]) >= MIN_CHANNELS:
                geometry = (*layer.kernel_size, *layer.stride, *layer.padding, *layer.dilation, layer.groups)
                if geometry == (3, 3, 1, 1, 1, 1, 1, 1, 1) and layer.padding_mode == "zeros":
                    layer.__class__ = cls
                    vars(layer)["_kernel_cache"] = {}

    def forward(self, x: Tensor) -> Tensor:
        is_cpu_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not is_cpu_float32 or self.weight.requires_grad or x[:, 0].numel() < MIN_TILES * TILE**2:
            return super().forward(x)
        result: Tensor = _Convolve.apply(x, self)
        return result

    def get_kernels(self, backward: bool) -> Tensor:
        """Return the transformed kernels [INPUT_TILE², in_channels, out_channels] of a forward or backward pass."""
        weight = self.weight
        state = (weight.data_ptr(), weight.is_inference() or weight._version)
        if backward not in self._kernel_cache or self._kernel_cache[backward][0] != state:
            taps = weight.permute(2, 3, 0, 1).flip(0, 1) if backward else weight.permute(2, 3, 1, 0)
            matrix = _build_transforms()[1]
            kernels = torch.kron(matrix, matrix) @ taps.reshape(9, -1)
            self._kernel_cache[backward] = state, kernels.view(-1, *taps.shape[2:])
        return self._kernel_cache[backward][1]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: Winograd) -> Tensor:
        context.layer = layer
        return _compute_convolution(x, layer.get_kernels(backward=False), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _compute_convolution(gradient, context.layer.get_kernels(backward=True), None), None


@functools.cache
def _build_transforms() -> tuple[Tensor, ...]:
    """Return the Toom-Cook matrices for the input, the kernel and the output."""

    def build_vandermonde(terms: int) -> Tensor:
        finite = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([finite, torch.eye(terms)[-1:]])

    matrices = (torch.linalg.inv(build_vandermonde(INPUT_TILE)).T, build_vandermonde(3), build_vandermonde(TILE).T)
    return tuple(matrix.where(matrix.abs() > 1e-9, 0).float().contiguous() for matrix in matrices)


class SparseMatrix(NamedTuple):
    """A matrix in compressed sparse row format."""

    indices: Tensor
    offsets: Tensor
    values: Tensor

    @classmethod
    def from_terms(cls, indices: Tensor, values: Tensor) -> "SparseMatrix":
        """The arguments broadcast to [rows..., terms]. Terms with a negative index or a value of 0 are omitted."""
        indices, values = (x.flatten(0, -2) for x in torch.broadcast_tensors(indices, values))
        is_stored = (indices >= 0) & (values != 0)
        return cls(indices[is_stored].int(), F.pad(is_stored.sum(1).cumsum(0), (1, 0)).int(), values[is_stored])

    def __matmul__(self, x: Tensor) -> Tensor:
        """`embedding_bag` gathers and sums in one pass, where a dense product would need a copy of each tile."""
        return F.embedding_bag(
            self.indices, x, self.offsets, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )


@functools.lru_cache(64)
def _build_strip_transforms(count: int, height: int, width: int, top: int, bottom: int) -> list[SparseMatrix]:
    """Return the vertical and horizontal input transforms of a strip, and then those of the output.

    They act on matrices [positions, channels]. The strip is [count, height, width], and has `top` and `bottom` rows of
    zero padding, so that its result has `top + height + bottom - 2` rows.
    """
    input_matrix, _, output_matrix = _build_transforms()
    result_height = top + height + bottom - 2
    rows, columns = -(-result_height // TILE), -(-width // TILE)

    def build_indices(*shape: int) -> Tensor:
        return torch.arange(math.prod(shape), dtype=torch.int32).view(shape)

    def split_tiles(indices: Tensor, dim: int, before: int, tile_count: int) -> Tensor:
        after = TILE * tile_count + 2 - before - indices.shape[dim]
        padded = F.pad(indices, (0, 0) * (indices.ndim - 1 - dim) + (before, after), value=-1)
        return padded.unfold(dim, INPUT_TILE, TILE)[..., None, :]

    vertical = split_tiles(build_indices(count, height, width), 1, top, rows)
    horizontal = split_tiles(build_indices(count * rows, width, INPUT_TILE), 1, 1, columns)
    products = build_indices(INPUT_TILE, INPUT_TILE, count * rows * columns).permute(2, 1, 0)[..., None, :]
    partial = build_indices(count, rows, columns, INPUT_TILE, TILE).permute(0, 1, 4, 2, 3).flatten(1, 2)
    x = torch.arange(width)
    return [
        SparseMatrix.from_terms(vertical, input_matrix),
        SparseMatrix.from_terms(horizontal, input_matrix),
        SparseMatrix.from_terms(products, output_matrix),
        SparseMatrix.from_terms(partial[:, :result_height, x // TILE], output_matrix[x % TILE]),
    ]


def _compute_convolution(x: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    (count, in_channels, height, width), out_channels = x.shape, kernels.shape[2]
    result = torch.empty(count, out_channels, height, width, memory_format=torch.channels_last)
    columns = -(-width // TILE)
    tile_count = max(CHUNK_SIZE // (INPUT_TILE**2 * max(in_channels, out_channels)), in_channels // 2, columns)
    strip_height = TILE * (tile_count // columns)
    batch_size = max(1, strip_height // height)
    for images, targets in zip(*(y.permute(0, 2, 3, 1).split(batch_size) for y in (x, result)), strict=True):
        for start in range(0, height, strip_height):
            end = start + strip_height
            strip, target = images[:, max(0, start - 1) : end + 1], targets[:, start:end]
            transforms = _build_strip_transforms(*strip.shape[:3], start == 0, end >= height)
            tiles = transforms[1] @ (transforms[0] @ strip.flatten(0, 2).contiguous())
            products = tiles.view(-1, INPUT_TILE**2, in_channels).transpose(0, 1) @ kernels
            values = transforms[3] @ (transforms[2] @ products.flatten(0, 1))
            torch.add(values.view_as(target), 0 if bias is None else bias, out=target)
    return result
