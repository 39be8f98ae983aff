"""The super-resolution network. The result is a complete style model: `base_model`, with that network added."""

from pathlib import Path
from typing import cast

import torch
from PIL import Image
from torch import nn

from sfumato.data.augmentation import (
    adjust_color,
    crop_randomly,
    reduce_resolution,
    resize_images,
    sample_color_jitter,
)
from sfumato.data.prepare import Datasets
from sfumato.device import Runtime
from sfumato.media.contact_sheet import build_labelled_rows
from sfumato.media.tensors import to_images
from sfumato.models.super_resolution import SuperResolution, SuperResolutionConfig
from sfumato.pipelines.upscaling import upscale_canvas
from sfumato.storage.model_directory import read_weights
from sfumato.storage.style_model import StyleModel
from sfumato.training.config import Recipe
from sfumato.training.pixels import build_pixel_spec, check_crop_sizes, move_pixels, read_sample_images
from sfumato.training.reconstruction import ReconstructionLoss, ReconstructionLossConfig
from sfumato.training.task import Batch, Losses

BLUR_PROBABILITY = 0.45  # of an input that was enlarged, as the pipeline's inputs are for factors above 4


class SuperResolutionRecipe(Recipe, tag="super-resolution", frozen=True):
    base_model: str
    model: SuperResolutionConfig
    loss: ReconstructionLossConfig

    def __post_init__(self) -> None:
        check_crop_sizes(self.paintings)


class SuperResolutionTask:
    def __init__(self, recipe: SuperResolutionRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime, self.loss = recipe, runtime, ReconstructionLoss(recipe.loss, runtime)
        self.base_model = StyleModel.load(recipe.base_model)
        self.dataset_specs = {"paintings": build_pixel_spec(recipe.paintings)}

    def build_network(self, datasets: Datasets, initial_model: str | None) -> nn.ModuleDict:
        model = SuperResolution(self.recipe.model)
        if initial_model:
            read_weights(initial_model, "super_resolution", model)
        return self.loss.add_discriminator(model)

    def compute_losses(self, network: nn.ModuleDict, batch: Batch) -> Losses:
        rng, size = batch.rng, self.recipe.paintings.crop_size
        images = crop_randomly(move_pixels(batch.read_columns(), self.runtime), size, rng, unscaled_probability=0.85)
        transposed, blurred, factor = rng.uniform(3).T
        images = torch.where(transposed.to(images.device).view(-1, 1, 1, 1) < 0.5, images.mT, images)
        images, input_size = adjust_color(images, sample_color_jitter(rng, 0.5)), size // SuperResolution.factor
        inputs = reduce_resolution(images, torch.where(blurred < BLUR_PROBABILITY, 1.05 + 0.75 * factor, 1), input_size)
        with self.runtime.autocast():
            output = network["model"](inputs, rng.normal(1, input_size, input_size).to(inputs.device))
        return self.loss(network, output, images, batch.step)

    def render_samples(self, network: nn.ModuleDict, datasets: Datasets) -> Image.Image:
        images, model = read_sample_images(datasets["paintings"], self.runtime), cast(SuperResolution, network["model"])
        size = images.shape[2]
        inputs = to_images(resize_images(images, size // model.factor))
        results = [upscale_canvas(x, (size, size), lambda: model, self.runtime, 0) for x in inputs]
        return build_labelled_rows({"original": to_images(images), "input": inputs, "result": results}, size)

    def export_model(self, network: nn.ModuleDict, directory: Path, card: str) -> None:
        base, model = self.base_model, cast(SuperResolution, network["model"])
        StyleModel(base.config, base.autoencoder, base.denoiser, base.one_step, model).save(directory, card)
