"""ResNet-18 features for the discriminator and the style loss. No evaluation metric uses this network."""

import functools

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from sfumato.hub import download_file

REPOSITORY = "timm/resnet18.a1_in1k"
WIDTHS = (64, 64, 128, 256, 512)  # the channels at 1/2, 1/4, ... of the input resolution


class ResNet(nn.Module):
    """The first `scale_count` scales, frozen. It avoids timm, whose import takes seconds and loads torchvision."""

    def __init__(self, scale_count: int = len(WIDTHS)) -> None:
        super().__init__()
        weights = load_file(download_file(REPOSITORY, "model.safetensors", "ResNet-18"))
        self.stem = _fold_batch_norm(weights, "conv1", "bn1", 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_Block(weights, f"layer{index}.0", min(index, 2)), _Block(weights, f"layer{index}.1", 1))
            for index in range(1, scale_count)
        )
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        taps = [self.stem(images).relu_()]
        for index, stage in enumerate(self.stages):
            taps.append(stage(taps[-1] if index else F.max_pool2d(taps[0], 3, 2, 1)))
        return taps


class _Block(nn.Module):
    def __init__(self, weights: dict[str, Tensor], name: str, stride: int) -> None:
        super().__init__()
        build_conv = functools.partial(_fold_batch_norm, weights)
        self.conv1 = build_conv(f"{name}.conv1", f"{name}.bn1", stride)
        self.conv2 = build_conv(f"{name}.conv2", f"{name}.bn2", 1)
        self.skip = build_conv(f"{name}.downsample.0", f"{name}.downsample.1", stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.conv2(self.conv1(x).relu_()) + self.skip(x), inplace=True)


def _fold_batch_norm(weights: dict[str, Tensor], convolution: str, norm: str, stride: int) -> nn.Conv2d:
    """Return the layer `convolution` with the batch norm `norm` fused into it."""
    kernel = weights[f"{convolution}.weight"]
    mean, variance, scale, shift = (
        weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
    )
    layer = nn.Conv2d(kernel.shape[1], len(kernel), kernel.shape[2], stride, kernel.shape[2] // 2, device="meta")
    layer.weight, layer.bias = nn.utils.fuse_conv_bn_weights(kernel, None, mean, variance, 1e-5, scale, shift)
    return layer
