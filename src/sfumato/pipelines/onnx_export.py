"""Export of a one-step style model to ONNX. docs/onnx.md specifies the graph's inputs and output."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from sfumato.errors import SfumatoError
from sfumato.extras import require_extra
from sfumato.media.atomic_write import check_writable_path, write_bytes
from sfumato.media.tensors import from_uint8, to_uint8
from sfumato.models.one_step_stylizer import OneStepStylizer
from sfumato.ops.content_condition import extract_content
from sfumato.pipelines.style_transfer import to_one_step_controls
from sfumato.storage.model_directory import ModelSource
from sfumato.storage.style_model import StyleModel, load_style_model

INPUT_NAMES = ("photo", "painting", "noise", "detail", "content_scale", "style_scale")
OPSET_VERSION = 18


class OneStepGraph(nn.Module):
    """The one-step path of `StyleTransfer` for one style, without resizing or tiling."""

    def __init__(self, model: StyleModel, network: OneStepStylizer) -> None:
        super().__init__()
        self.autoencoder, self.network = model.autoencoder, network

    def forward(
        self, photo: Tensor, painting: Tensor, noise: Tensor, detail: Tensor, content_scale: Tensor, style_scale: Tensor
    ) -> Tensor:
        """Images are bytes [height, width, 3], `noise` is [4, height / 8, width / 8], and the controls are scalars."""
        controls = to_one_step_controls(detail[None], content_scale[None], style_scale[None])
        condition = extract_content(from_uint8(photo[None]), controls[0])
        style_latents = self.autoencoder.encode(from_uint8(painting[None]))
        return to_uint8(self.network(noise[None], condition, *controls, style_latents))[0].permute(1, 2, 0)


def export_onnx(source: ModelSource, path: Path, overwrite: bool = False) -> None:
    """Write the one-step network of the style model `source`, with its weights, to the file `path`.

    The model's default controls and style resolution are stored as metadata.

    Raises:
        SfumatoError: the model has no `OneStepStylizer`, `path` cannot be written, or the onnx extra is missing.
    """
    check_writable_path(path, overwrite)
    model = load_style_model(source)
    if not (isinstance(model, StyleModel) and model.one_step):
        raise SfumatoError(
            f"{source} cannot be exported to ONNX: that needs a one-step network, which the recipe one-pass now trains"
        )
    require_extra("onnx", "the ONNX export")
    photo_multiple, factor = model.size_multiple, model.autoencoder.factor
    height, width, painting_height, painting_width = torch.export.dims("rows", "columns", "style_rows", "style_columns")
    dynamic_shapes = (
        {0: photo_multiple * height, 1: photo_multiple * width},
        {0: 2 * factor * painting_height, 1: 2 * factor * painting_width},
        {1: photo_multiple // factor * height, 2: photo_multiple // factor * width},
        *[None] * 3,
    )
    images = (torch.zeros(*size, 3, dtype=torch.uint8) for size in ((96, 160), (112, 176)))
    noise = torch.zeros(model.autoencoder.channels, 96 // factor, 160 // factor)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            OneStepGraph(model, model.one_step).eval(),
            (*images, noise, *(torch.tensor(1.0) for _ in range(3))),
            input_names=INPUT_NAMES,
            output_names=["image"],
            opset_version=OPSET_VERSION,
            dynamic_shapes=dynamic_shapes,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this installation
    program.model.metadata_props.update(
        {name: str(getattr(model.config.defaults, name)) for name in INPUT_NAMES[3:]},
        style_resolution=str(model.config.style_resolution),
    )
    write_bytes(path, program.model_proto.SerializeToString(), overwrite)
