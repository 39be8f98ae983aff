"""The checkpoint that ArtFusion's authors released, as a model directory."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from sfumato.config import parse_config
from sfumato.diffusion.processes import Ddpm, compute_alpha_bars
from sfumato.encoders.checkpoints import read_checkpoint
from sfumato.encoders.kl import convert_f16_weights
from sfumato.errors import SfumatoError
from sfumato.media.atomic_write import check_writable_path
from sfumato.models.artfusion_unet import ArtFusionConfig, ArtFusionNet
from sfumato.storage.artfusion_weights import get_release_tensor, load_release_weights
from sfumato.storage.style_model import StyleConfig, StyleModel, build_denoiser

CARD = """# ArtFusion, imported

The averaged (EMA) denoiser of {parameters:,} parameters and the kl-f16 autoencoder from a checkpoint in the format of
https://github.com/ChenDarYen/ArtFusion, converted to float16 by `sfumato import`. The checkpoint's own terms apply.
"""


def import_checkpoint(checkpoint: str | Path, out: str | Path, head_width: int = 64, overwrite: bool = False) -> Path:
    """Convert a checkpoint, and return the model directory. Its shapes give every size except `head_width`."""
    out = Path(out)
    for name in ("config.json", "README.md", "denoiser.safetensors", "autoencoder.safetensors"):
        check_writable_path(out / name, overwrite)
    tensors = read_checkpoint(Path(checkpoint))
    config = StyleConfig(_infer_config(tensors, head_width), Ddpm())
    net = build_denoiser(config)
    assert isinstance(net, ArtFusionNet)
    load_release_weights(net, tensors)
    if "betas" in tensors and not _has_default_schedule(tensors["betas"]):
        raise SfumatoError(f"{checkpoint} was trained with another noise schedule than ArtFusion's")
    card = CARD.format(parameters=sum(each.numel() for each in net.parameters()))
    StyleModel(config, convert_f16_weights(tensors, checkpoint), net).save(out, card)
    return out


def _infer_config(tensors: Mapping[str, Tensor], head_width: int) -> ArtFusionConfig:
    embedding, sinusoids = get_release_tensor(tensors, "time.mlp.0.weight").shape
    width, inputs = get_release_tensor(tensors, "down.0.0.weight").shape[:2]
    channels = len(get_release_tensor(tensors, "out.weight"))
    values = {"channels": channels, "refined": inputs - channels, "widths": (width, 2 * width)}
    values |= {"head_width": head_width, "sinusoids": sinusoids, "embedding": embedding}
    return parse_config({"kind": "artfusion", **values}, ArtFusionConfig, "the checkpoint and --head-width")


def _has_default_schedule(betas: Tensor) -> bool:
    expected = compute_alpha_bars(Ddpm())
    return betas.shape == expected.shape and (1 - betas.double()).cumprod(0).allclose(expected, atol=1e-3)
