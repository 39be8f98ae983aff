"""The style denoiser, by self-reconstruction: one crop is the target, the content and the style."""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sfumato.config import Config, UnitFloat
from sfumato.data.augmentation import adjust_color, crop_randomly, sample_color_jitter
from sfumato.data.crops import CropConfig
from sfumato.data.prepare import Datasets
from sfumato.device import Runtime
from sfumato.diffusion.processes import Flow
from sfumato.encoders.autoencoders import Autoencoder
from sfumato.models.style_denoiser import StyleDenoiser, StyleDenoiserConfig
from sfumato.ops.content_condition import extract_content
from sfumato.rng import PerSampleGenerator
from sfumato.storage.autoencoders import check_same_space, open_autoencoder
from sfumato.storage.model_directory import read_weights
from sfumato.storage.style_model import Denoiser, StyleConfig, StyleModel, build_denoiser
from sfumato.training.config import Recipe
from sfumato.training.pixels import build_pixel_spec, check_crop_sizes, move_pixels, render_style_samples
from sfumato.training.task import Batch, Losses

PURE_NOISE_PROBABILITY = 0.03  # of the timestep 1, which a logit-normal distribution never reaches
SMOOTH_NOISE_CELL_SIZE = 56  # pixels


class StyleDropoutConfig(Config, frozen=True):
    content: UnitFloat = 0.15  # the probability of the null content
    style: UnitFloat = 0.06  # the probability of the null style, for a painting
    photo_style: UnitFloat = 0.7  # the same for a photo


class StyleRecipe(Recipe, tag="style", frozen=True):
    autoencoder: str
    model: StyleConfig
    photos: CropConfig
    dropout: StyleDropoutConfig
    photo_fraction: UnitFloat = 0.04  # of the samples, if the run has photos
    color_jitter_probability: UnitFloat = 0.6

    def __post_init__(self) -> None:
        check_crop_sizes(self.paintings, self.photos)
        if not (isinstance(self.model.denoiser, StyleDenoiserConfig) and isinstance(self.model.process, Flow)):
            raise ValueError('the task style requires the denoiser kind "cross-attention" and the process kind "flow"')


class StyleTask:
    def __init__(self, recipe: StyleRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime = recipe, runtime
        self.autoencoder = runtime.move_module(open_autoencoder(recipe.autoencoder))
        StyleModel(recipe.model, self.autoencoder, lambda: build_denoiser(recipe.model))  # checks the channel counts
        photos = build_pixel_spec(recipe.photos, required=False)
        self.dataset_specs = {"paintings": build_pixel_spec(recipe.paintings), "photos": photos}

    def build_network(self, datasets: Datasets, initial_model: str | None) -> Denoiser:
        return initialize_denoiser(self.recipe.model, self.autoencoder, initial_model)

    def compute_losses(self, network: StyleDenoiser, batch: Batch) -> Losses:
        recipe, rng, device, process = self.recipe, batch.rng, self.runtime.device, self.recipe.model.process
        assert isinstance(process, Flow)
        sources, is_photo = move_pixels(batch.read_columns(), self.runtime), rng.uniform() < recipe.photo_fraction
        is_photo &= "photos" in batch.datasets
        if is_photo.any():
            sources[is_photo] = move_pixels(batch.read_columns("photos", is_photo), self.runtime)
        images = crop_randomly(sources, recipe.paintings.crop_size, rng, (1.0, 1.5))
        images = adjust_color(images, sample_color_jitter(rng, recipe.color_jitter_probability))

        detail, content_draw, style_draw, pure_noise_draw = rng.uniform(4).to(device).T
        keep_content, detail = content_draw >= recipe.dropout.content, 0.05 + 0.9 * detail
        keep_style = style_draw >= torch.where(is_photo, recipe.dropout.photo_style, recipe.dropout.style).to(device)
        content = extract_distorted_content(images, detail, rng) * keep_content.view(-1, 1, 1, 1)
        timestep = (process.logit_mean + process.logit_deviation * rng.normal().to(device)).sigmoid()
        timestep = torch.where(pure_noise_draw < PURE_NOISE_PROBABILITY, 1.0, timestep)

        with torch.no_grad(), self.runtime.autocast():
            latents = self.autoencoder.encode(self.runtime.move_tensor(images)).float()
        noise, masks = rng.normal(*latents.shape[1:]).to(device), build_attention_masks(latents.shape[2] // 2, device)
        with self.runtime.autocast():
            style = network.drop_style(network.style_encoder(latents), keep_style)
            x, mask = latents.lerp(noise, timestep.view(-1, 1, 1, 1)), masks[batch.step % len(masks)]
            velocity, _ = network(x, timestep, content, detail * keep_content, style, mask)
        return {"denoising": F.mse_loss(velocity, noise - latents)}

    def render_samples(self, network: StyleDenoiser, datasets: Datasets) -> Image.Image:
        return render_style_samples(StyleModel(self.recipe.model, self.autoencoder, network), datasets, self.runtime)

    def export_model(self, network: StyleDenoiser, directory: Path, card: str) -> None:
        StyleModel(self.recipe.model, self.autoencoder, network).save(directory, card)


def initialize_denoiser(config: StyleConfig, autoencoder: Autoencoder, initial_model: str | None) -> Denoiser:
    """Return a new denoiser, or that of `initial_model`, which must use the latents of `autoencoder`."""
    denoiser = build_denoiser(config)
    if initial_model:
        check_same_space(initial_model, autoencoder)
        read_weights(initial_model, "denoiser", denoiser)
    return denoiser


def extract_distorted_content(images: Tensor, detail: Tensor, rng: PerSampleGenerator) -> Tensor:
    """Return the content condition with random hue, tone and noise, so that colour must come from the style."""
    size, (hue, gamma), (gray, smooth_gain, noise_gain) = images.shape[2], rng.normal(2).T, rng.uniform(3).T
    gamma, smooth_gain, noise_gain = (x.to(images.device).view(-1, 1, 1, 1) for x in (gamma, smooth_gain, noise_gain))
    jitter = F.pad(torch.stack([0.7 * hue, -(gray < 0.15).float()], 1), (0, 2))
    distorted = 2 * ((adjust_color(images, jitter) + 1.02) / 2.02) ** (0.35 * gamma).exp() - 1
    cell_count = max(2, size // SMOOTH_NOISE_CELL_SIZE)
    smooth_noise = 1.5 * smooth_gain * rng.normal(4, cell_count, cell_count).to(images.device)
    smooth_noise = F.interpolate(smooth_noise, size // 8, mode="bilinear")
    content = extract_content(distorted, detail, 0.3 * smooth_noise[:, :1]).content
    content[:, :3] += smooth_noise[:, 1:] * (0.08 + 0.6 * (1 - detail.view(-1, 1, 1, 1)) ** 2)  # base luma and chroma
    return content.addcmul(noise_gain, rng.normal(*content.shape[1:]).to(images.device), value=0.15)


@functools.cache
def build_attention_masks(grid_size: int, device: torch.device) -> list[Tensor]:
    """Return additive masks [positions, tokens] for a square grid, which keep the denoiser from copying its target.

    All of them hide the tokens near a position. Four of the five also hide its own half of the crop.
    """
    rows, columns = torch.cartesian_prod(*[torch.arange(grid_size, device=device)] * 2).T
    distance = torch.maximum((rows[:, None] - rows).abs(), (columns[:, None] - columns).abs())
    horizontal, vertical = ((x[:, None] < grid_size // 2) != (x < grid_size // 2) for x in (columns, rows))
    visible = [distance > 2, *(other_half & (distance > 3) for other_half in [horizontal] * 3 + [vertical])]
    return [torch.where(mask, 0.0, -1e4) for mask in visible]
