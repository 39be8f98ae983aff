"""VGG-16 features, and ArtFusion's style vector (section 4.1 of the paper)."""

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from sfumato.hub import download_file

REPOSITORY = "timm/vgg16.tv_in1k"
STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width, convolutions


def get_style_length(stages: int) -> int:
    """Return the length of a style vector: 2944 for five stages. Fewer stages give a prefix of it."""
    return 2 * sum(width for width, _ in STAGES[:stages])


class Vgg(nn.Module):
    """The first `stages` stages of VGG-16, frozen."""

    shift: Tensor
    scale: Tensor

    def __init__(self, stages: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        channels = 3
        for width, depth in STAGES[:stages]:
            layers: list[nn.Module] = []
            for _ in range(depth):
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
                channels = width
            self.stages.append(nn.Sequential(*layers))
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1))
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1))
        self.requires_grad_(False)

    def forward(self, images: Tensor, stages: int | None = None) -> list[Tensor]:
        """Return the last activation of each stage: relu1_2, relu2_2, relu3_3, relu4_3, relu5_3."""
        features = [self.stages[0]((images - self.shift) / self.scale)]
        for stage in self.stages[1:stages]:
            features.append(stage(F.max_pool2d(features[-1], 2)))
        return features

    def compute_style_vector(self, images: Tensor) -> Tensor:
        """Return [batch, length]: for each stage, the channels' unbiased standard deviations and then their means."""
        parts = []
        for feature_map in self(images):
            feature_map = feature_map.float()
            mean = feature_map.mean((2, 3), keepdim=True)
            variance = feature_map.sub_(mean).square_().sum((2, 3)) / (
                feature_map[0, 0].numel() - 1
            )  # `std` is far slower
            parts += [variance.sqrt(), mean.flatten(1)]
        return torch.cat(parts, 1)


def load_vgg(stages: int) -> Vgg:
    """Return VGG-16 with its ImageNet weights, which the first call downloads."""
    vgg = Vgg(stages)
    convolutions = [layer for layer in vgg.modules() if isinstance(layer, nn.Conv2d)]
    with safe_open(download_file(REPOSITORY, "model.safetensors", "VGG-16"), "pt") as file:
        names = file.keys()
        indices = sorted({int(name.split(".")[1]) for name in names if name.startswith("features.")})
        for layer, index in zip(convolutions, indices, strict=False):
            layer.load_state_dict({part: file.get_tensor(f"features.{index}.{part}") for part in ("weight", "bias")})
    return vgg
