"""Either stage of Text-to-Classic's cascade (eq. 20 of the paper), in pixels."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from sfumato.config import UnitFloat
from sfumato.data.captions import CaptionConfig
from sfumato.data.columns import PIXEL_COLUMN
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.data.texts import Captioning
from sfumato.device import Runtime
from sfumato.diffusion.processes import AUGMENTATION_PROCESS
from sfumato.encoders.t5 import TextEncoder
from sfumato.media.contact_sheet import build_labelled_rows
from sfumato.media.tensors import downsample_images, from_uint8, to_images
from sfumato.models.imagen_unet import Unet
from sfumato.pipelines.stages import sample_base, sample_upscaler
from sfumato.storage.model_directory import read_weights
from sfumato.storage.paint_model import (
    BaseConfig,
    BaseStage,
    PaintModel,
    StageInputs,
    UpscalerConfig,
    UpscalerStage,
    build_unet,
)
from sfumato.training.config import Recipe
from sfumato.training.task import Batch, Losses

SHEET_COLUMN_COUNT = 6
MAX_SHEET_STEPS = 20


class CascadeRecipe(Recipe, tag="cascade", frozen=True):
    model: BaseConfig | UpscalerConfig
    captions: CaptionConfig
    text_dropout: UnitFloat = 0.1
    max_augmentation: UnitFloat = 1.0  # an upscaler's low-resolution image is noised to a time between 0 and this

    def __post_init__(self) -> None:
        model, size = self.model, self.paintings.crop_size
        multiple = math.lcm(model.denoiser.multiple, model.factor if isinstance(model, UpscalerConfig) else 1)
        if size % multiple or model.side % multiple:
            raise ValueError(f"model.side and paintings.crop_size must be multiples of {multiple}")
        if size != model.side and not (isinstance(model, UpscalerConfig) and model.denoiser.local):
            raise ValueError("paintings.crop_size must equal model.side: only a local upscaler trains on crops")


class CascadeTask:
    def __init__(self, recipe: CascadeRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime = recipe, runtime
        captioning = Captioning(recipe.captions, TextEncoder(recipe.model.text, runtime))
        self.dataset_specs = {"paintings": DatasetSpec(recipe.paintings, [PIXEL_COLUMN], captioning)}

    def build_network(self, datasets: Datasets, initial_model: str | None) -> Unet:
        network = build_unet(self.recipe.model)
        if initial_model:
            read_weights(initial_model, "base" if isinstance(self.recipe.model, BaseConfig) else "upscaler", network)
        return network

    def compute_losses(self, network: nn.Module, batch: Batch) -> Losses:
        x, log_snr, target, *conditions = (part.to(self.runtime.device) for part in self.build_examples(batch))
        with self.runtime.autocast():
            return {"denoising": F.mse_loss(network(x, log_snr, *conditions).float(), target)}

    def build_examples(self, batch: Batch) -> list[Tensor]:
        """Return the noised images, their log SNRs, the targets, and then the network's conditions."""
        config, columns = self.recipe.model, batch.read_columns()
        flip_draw, text_draw, augmentation = batch.rng.uniform(3).T
        images = from_uint8(columns["pixels"])
        images = torch.where(flip_draw.view(-1, 1, 1, 1) < 0.5, images.flip(3), images)
        conditions = [columns["text"] * (text_draw >= self.recipe.text_dropout).view(-1, 1, 1), columns["squashed"]]
        if isinstance(config, UpscalerConfig):
            low_resolution, time = downsample_images(images, config.factor), augmentation * self.recipe.max_augmentation
            origin, gain = config.compute_origin_and_gain(low_resolution)
            images = (images - origin) * gain
            condition = F.interpolate(low_resolution, scale_factor=config.factor, mode="nearest")
            conditions += AUGMENTATION_PROCESS.add_noise_at(condition, time, batch.rng)[:2]
        return [*config.process.add_noise(images, batch.rng), *conditions]

    def render_samples(self, network: Unet, datasets: Datasets) -> Image.Image:
        columns = datasets["paintings"].read_samples(range(SHEET_COLUMN_COUNT))
        model, rows = self._build_model(network), {"painting": from_uint8(columns["pixels"])}
        inputs = StageInputs(columns["text"], range(SHEET_COLUMN_COUNT), self.runtime)
        model = model.with_settings(lambda defaults: {"steps": min(MAX_SHEET_STEPS, defaults.steps)})
        if isinstance(model.first, BaseStage):
            rows["from its caption"] = sample_base(model.first, inputs)
        if model.upscaler:
            rows["downsampled"] = downsample_images(rows["painting"], model.upscaler.config.factor)
            rows["upscaled"] = sample_upscaler(model.upscaler, inputs, rows["downsampled"])
        return build_labelled_rows({name: to_images(row) for name, row in rows.items()}, 256)

    def export_model(self, network: Unet, directory: Path, card: str) -> None:
        self._build_model(network).save(directory, card)

    def _build_model(self, network: Unet) -> PaintModel:
        config = self.recipe.model
        if isinstance(config, BaseConfig):
            return PaintModel(first=BaseStage(config, network))
        return PaintModel(upscaler=UpscalerStage(config, network))
