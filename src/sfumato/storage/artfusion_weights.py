"""The weights of ArtFusion's release, under our names."""

import re
from collections.abc import Mapping

from torch import Tensor

from sfumato.errors import SfumatoError
from sfumato.models.artfusion_unet import ArtFusionNet

# From our names to the release's, applied in order
_RENAMES = (
    (r"^time\.", "time_embed."),
    (r"^style\.mlp\.", "context_emb."),
    (r"^refiner\.modulation\.", "content_adaLN_modulation."),
    (r"^refiner\.squeeze\.", "content_in."),
    (r"^out\.", "out.conv."),
    (r"^norm\.", "out.norm_final."),
    (r"^modulation\.", "out.modulation."),
    (r"^down\.([1-9]\d*)\.0\.(weight|bias)$", r"down.\1.0.op.\2"),
    (r"^up\.(\d+)\.2\.1\.", r"up.\1.2.conv."),
    (r"^down\.", "input_blocks."),
    (r"^middle\.", "middle_block."),
    (r"^up\.", "output_blocks."),
    (r"\.modulation\.", ".adaLN_modulation.1."),
    (r"\.first\.", ".in_layers."),
    (r"\.second\.", ".out_layers.3."),
    (r"\.skip\.", ".skip_connection."),
    (r"\.out\.", ".proj_out."),
)


def get_release_key(name: str) -> str:
    """The checkpoint's key for the averaged (EMA) copy of one of our tensors."""
    if name == "style.null":
        return "null_style_vector_ema.weight"
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return "model_ema.diffusion_model" + name.replace(".", "")


def get_release_tensor(checkpoint: Mapping[str, Tensor], name: str) -> Tensor:
    if get_release_key(name) not in checkpoint:
        raise SfumatoError(f"the checkpoint lacks {get_release_key(name)}: is it ArtFusion's, with its EMA weights?")
    return checkpoint[get_release_key(name)]


def load_release_weights(net: ArtFusionNet, checkpoint: Mapping[str, Tensor]) -> None:
    weights = {}
    for name, parameter in net.state_dict().items():
        stored = get_release_tensor(checkpoint, name)
        if stored.squeeze().shape != parameter.squeeze().shape:
            raise SfumatoError(
                f"the checkpoint's {get_release_key(name)} has the shape {list(stored.shape)}, which does not fit"
            )
        weights[name] = stored.reshape(parameter.shape)
    net.load_state_dict(weights)
