"""Full autoencoders, run by diffusers: Stable Diffusion's, and the paper's kl-f16."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.encoders.checkpoints import read_checkpoint
from sfumato.errors import SfumatoError
from sfumato.extras import require_extra
from sfumato.hub import download_file

# ArtFusion's constants for the 16 channels of kl-f16: z = (mean - shift) * scale
# fmt: off
F16_SHIFT = (-0.7449, -0.4035, 0.4347, -0.2002, -0.4501, 0.4839, -1.0560, 1.5971,
             0.4377, -1.4263, -0.3681, -1.1490, 0.1817, -0.2732, -1.2297, -0.3025)
F16_SCALE = (0.3335, 0.1840, 0.3386, 0.3695, 0.3052, 0.3254, 0.3262, 0.2794,
             0.3670, 0.3812, 0.2283, 0.3122, 0.3555, 0.3291, 0.3485, 0.3699)
# fmt: on

_CONSTANTS = {"shift": "shift_values", "scale": "scale_factors"}  # later checkpoints hold their own
_RENAMES = (
    (r"\.down\.(\d)", r".down_blocks.\1"),
    (r"\.up\.(\d)", lambda match: f".up_blocks.{4 - int(match[1])}"),
    (r"\.mid\.block_(\d)", lambda match: f".mid_block.resnets.{int(match[1]) - 1}"),
    (r"\.mid\.attn_1", ".mid_block.attentions.0"),
    (r"\.block\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"\.norm\.", ".group_norm."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"\.proj_out\.", ".to_out.0."),
)


class HubConfig(Config, tag="hub", tag_field="kind", frozen=True):
    """An autoencoder in diffusers' format on the hub. A model directory holds only its name."""

    repository: str


class F16Config(Config, tag="kl-f16", tag_field="kind", frozen=True):
    width: PositiveInt = 128
    shift: tuple[float, ...] = F16_SHIFT
    scale: tuple[float, ...] = F16_SCALE


def download_autoencoder(config: HubConfig) -> Path:
    """Return the cache directory with the config and the weights. This needs no diffusers."""
    download_file(config.repository, "config.json")
    return download_file(config.repository, "diffusion_pytorch_model.safetensors", "the full autoencoder").parent


class KlAutoencoder(nn.Module):
    """Encodes images to scaled posterior means, and decodes those."""

    receptive_field_radius = None  # attention and group normalisation are global
    shift: Tensor
    scale: Tensor

    def __init__(self, config: HubConfig | F16Config) -> None:
        """A hub autoencoder comes with its weights; kl-f16 is built empty."""
        require_extra("diffusers", "the full autoencoder")
        from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
        from diffusers.models.resnet import ResnetBlock2D

        super().__init__()
        self.config = config
        self.vae: Any
        if isinstance(config, HubConfig):
            directory = download_autoencoder(config)
            settings = json.loads((directory / "config.json").read_bytes())
            self.vae = AutoencoderKL.from_pretrained(directory)
            shift, scale = [settings.get("shift_factor") or 0.0], [self.vae.config.scaling_factor]
        else:
            self.vae = AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 4 + ("AttnDownEncoderBlock2D",),
                up_block_types=("AttnUpDecoderBlock2D",) + ("UpDecoderBlock2D",) * 4,
                block_out_channels=tuple(config.width * multiple for multiple in (1, 1, 2, 2, 4)),
                layers_per_block=2,
                latent_channels=16,
            )
            shift, scale = list(config.shift), list(config.scale)
        self.register_buffer("shift", torch.tensor(shift).view(-1, 1, 1), persistent=False)
        self.register_buffer("scale", torch.tensor(scale).view(-1, 1, 1), persistent=False)
        self.channels: int = self.vae.config.latent_channels
        self.factor: int = 2 ** (len(self.vae.config.block_out_channels) - 1)
        self.requires_grad_(False).eval()
        for layer in self.modules():
            if isinstance(layer, nn.SiLU):
                layer.inplace = True  # each follows a norm, and allocation is slow at these sizes
            elif isinstance(layer, ResnetBlock2D):
                layer.forward = functools.partial(_run_resnet_block, layer)

    def encode(self, images: Tensor) -> Tensor:
        mean: Tensor = self.vae.encode(images).latent_dist.mean
        return (mean.float() - self.shift) * self.scale

    def decode(self, latents: Tensor) -> Tensor:
        images: Tensor = self.vae.decode(latents / self.scale + self.shift).sample
        return images.float()


def _run_resnet_block(block: Any, x: Tensor, temb: None = None) -> Tensor:
    """`ResnetBlock2D.forward`, without the two allocations of its sum and its division by 1."""
    hidden = block.conv1(block.nonlinearity(block.norm1(x)))
    branch: Tensor = block.conv2(block.nonlinearity(block.norm2(hidden)))
    return branch.add_(block.conv_shortcut(x) if block.conv_shortcut else x)


def load_f16(path: Path) -> KlAutoencoder:
    return convert_f16_weights(read_checkpoint(path), path)


def convert_f16_weights(checkpoint: Mapping[str, Tensor], source: object) -> KlAutoencoder:
    """Build kl-f16 from its own checkpoint or an ArtFusion one. A missing key is an error that names `source`."""
    weights = {}
    for name, tensor in checkpoint.items():
        name = name.removeprefix("first_stage_model.")
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor[:, :, 0, 0] if ".to_" in name and tensor.ndim == 4 else tensor
    constants = {
        field: tuple(checkpoint[key].flatten().tolist()) for field, key in _CONSTANTS.items() if key in checkpoint
    }
    autoencoder = KlAutoencoder(F16Config(len(weights.get("encoder.conv_in.bias", range(32))), **constants))
    expected = autoencoder.vae.state_dict()
    for name, tensor in expected.items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise SfumatoError(f"{source} is not a kl-f16 autoencoder: {name} is missing or has another shape")
    autoencoder.vae.load_state_dict({name: weights[name] for name in expected})
    return autoencoder
