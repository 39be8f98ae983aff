import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from sfumato.ops.tiling import apply_tiled


@given(st.integers(1, 20), st.integers(1, 20), st.integers(4, 30))
def test_a_local_function_gives_the_same_in_tiles(height, width, tile_size):
    x, coarse = torch.rand(2, 1, 2 * height, 2 * width), torch.rand(height, width)

    def function(x, coarse):
        pooled = F.avg_pool2d(F.max_pool2d(x, 7, 1, 3), 2) + coarse
        return [pooled, F.interpolate(pooled, scale_factor=6)]

    torch.testing.assert_close(apply_tiled(function, [x, coarse], 2, 3, tile_size), function(x, coarse))
