"""The finisher: a copy of a local denoiser that is distilled to one pass, on pairs of a photo and a painting."""

import functools
from pathlib import Path

import msgspec
import torch
from PIL import Image
from torch import Tensor, nn

from sfumato.config import Config, NonNegativeFloat, PositiveInt
from sfumato.data.cache import Column, compute_fingerprint
from sfumato.data.columns import PIXEL_COLUMN, wrap_encoder
from sfumato.data.crops import CropConfig
from sfumato.data.datasets import Columns
from sfumato.data.prepare import Datasets, DatasetSpec
from sfumato.device import Runtime
from sfumato.diffusion.processes import Flow
from sfumato.encoders import vgg
from sfumato.errors import SfumatoError
from sfumato.ops.color_transfer import apply_color_maps, compute_palette
from sfumato.rng import PerSampleGenerator
from sfumato.storage.autoencoders import get_stored_networks
from sfumato.storage.format1 import contrast, resnet, woodblock
from sfumato.storage.format1.config import Settings, StoredConfig
from sfumato.storage.format1.finisher import (
    LATENT_FACTOR,
    MAX_CONTROLS,
    MIN_CONTROLS,
    DenoiserInputs,
    Finisher,
    FinisherConfig,
    StyleConditioning,
    compute_contrast_weight,
    compute_draft_weight,
)
from sfumato.storage.format1.local_denoiser import LocalConfig
from sfumato.storage.format1.patch_index import PatchIndex
from sfumato.storage.format1.perceptual_loss import WIDTHS, PerceptualLoss, halve_resolution
from sfumato.storage.format1.postprocessing import fit_color_maps
from sfumato.storage.format1.style_model import Format1StyleModel
from sfumato.storage.model_directory import read_weights, write_model
from sfumato.storage.style_model import load_style_model
from sfumato.training.config import Recipe
from sfumato.training.format1.common import SAMPLE_COUNT, build_contact_sheet, compute_grid_loss, sample_crops
from sfumato.training.format1.teacher import compute_draft_loss, sample_teacher
from sfumato.training.pixels import move_pixels
from sfumato.training.task import Batch, Losses

STYLE_RESOLUTION = 256  # VGG reads a painting at half the resolution of its patch index
CONTROL_PROBABILITY = 0.4  # that a control has a random value, not its default
PATCH_DROPOUT = 0.03  # the probability of a style without a patch index
STYLE_NOISE = 0.2
JITTER = 4  # pixels; a random shift keeps the strides of the loss networks from leaving a grid


class FinisherModelConfig(Config, frozen=True):
    finisher: FinisherConfig
    defaults: Settings


class FinisherLossConfig(Config, frozen=True):
    """The loss weights at the default guidance scales. Layers without a loss are frozen."""

    content: NonNegativeFloat = 0.3
    style: NonNegativeFloat = 8.0
    draft: NonNegativeFloat = 3.0  # trains the denoiser; content and style train the layers after it
    gradient_energy: NonNegativeFloat = 3.0  # within the draft loss
    grid: NonNegativeFloat = 3.0
    group_size: PositiveInt = 2  # photo crops per painting, whose statistics are pooled


class FinisherRecipe(Recipe, tag="finisher-format1", frozen=True):
    teacher: str
    model: FinisherModelConfig
    photos: CropConfig
    loss: FinisherLossConfig

    def __post_init__(self) -> None:
        painting_size, photo_size = self.paintings.crop_size, self.photos.crop_size
        if painting_size % 16 or photo_size % 16 or not 64 <= photo_size <= painting_size:
            raise ValueError("photos.crop_size must be from 64 to paintings.crop_size, and both multiples of 16")


class Student(nn.Module):
    """Gives the weights the key prefix that checkpoints of format 1 have."""

    def __init__(self, finisher: Finisher) -> None:
        super().__init__()
        self.finisher = finisher


class FinisherTask:
    def __init__(self, recipe: FinisherRecipe, runtime: Runtime) -> None:
        teacher, config = load_style_model(recipe.teacher), recipe.model.finisher
        if not (
            isinstance(teacher, Format1StyleModel) and teacher.is_local and teacher.autoencoder.factor == LATENT_FACTOR
        ):
            raise SfumatoError(f"teacher must be a local style model of format 1, got {recipe.teacher}")
        if config.drafts and not isinstance(teacher.config.process, Flow):
            raise SfumatoError(f"model.finisher.drafts requires rectified flow, which {recipe.teacher} does not use")
        if recipe.photos.crop_size % (multiple := config.downscale_factor * LATENT_FACTOR * teacher.denoiser.multiple):
            raise SfumatoError(f"photos.crop_size must be a multiple of {multiple} for this finisher")
        self.recipe, self.runtime, self.teacher = recipe, runtime, teacher
        self._trains_draft = config.drafts and recipe.loss.draft > 0
        self._trains_pixels = bool(recipe.loss.content or recipe.loss.style)
        if not (self._trains_draft or self._trains_pixels):
            raise SfumatoError("one of loss.content, loss.style and loss.draft must be above 0")
        runtime.move_module(teacher.autoencoder)
        runtime.move_module(teacher.denoiser)
        stages = teacher.config.vgg_stages
        load_vgg = functools.cache(lambda: runtime.move_module(vgg.load_vgg(stages)))
        compute_vector = wrap_encoder(runtime, lambda images: load_vgg().compute_style_vector(halve_resolution(images)))
        compute_moments = wrap_encoder(runtime, lambda images: self._perceptual_loss.compute_moments(images))
        columns = [
            PIXEL_COLUMN,
            Column("style", compute_fingerprint(vgg.REPOSITORY, stages, "halved"), compute_vector),
            Column("moments", compute_fingerprint(vgg.REPOSITORY, resnet.REPOSITORY, WIDTHS), compute_moments),
        ]
        self.dataset_specs = {
            "paintings": DatasetSpec(recipe.paintings, columns),
            "photos": DatasetSpec(recipe.photos, [PIXEL_COLUMN]),
        }

    def build_network(self, datasets: Datasets, initial_model: str | None) -> Student:
        config = self.teacher.config
        assert isinstance(config.denoiser, LocalConfig)
        finisher = Finisher(self.recipe.model.finisher, config.denoiser, vgg.get_style_length(config.vgg_stages))
        if initial_model:
            read_weights(initial_model, "finisher", finisher)
        else:
            finisher.denoiser.load_state_dict(self.teacher.denoiser.state_dict())
        for name, module in finisher.named_children():
            is_draft_layer = finisher.config.drafts and name in ("denoiser", "dials", "clean")
            module.requires_grad_(self._trains_draft if is_draft_layer else self._trains_pixels)
        finisher.denoiser.out.requires_grad_(self._trains_draft)
        finisher.denoiser.style.null.requires_grad_(False)
        return Student(finisher)

    def compute_losses(self, network: Student, batch: Batch) -> Losses:
        finisher, losses = network.finisher, Losses()
        weights, runtime, rng, paintings = self.recipe.loss, self.runtime, batch.rng, batch.read_columns()
        indices = range(weights.group_size * batch.indices.start, weights.group_size * batch.indices.stop)
        photo_rng = PerSampleGenerator.from_indices(self.recipe.train.seed + 1, indices)
        photos = move_pixels(batch.datasets["photos"].read_samples(indices), runtime)
        draws = torch.tensor(MIN_CONTROLS).lerp(torch.tensor(MAX_CONTROLS), rng.uniform(3))
        group_controls = (draws * (rng.uniform(3) < CONTROL_PROBABILITY)).to(runtime.device)
        controls = group_controls.repeat_interleave(weights.group_size, 0)
        noise = STYLE_NOISE * rng.uniform(1) * rng.normal(paintings["style"].shape[1])
        has_patches = (rng.uniform() >= PATCH_DROPOUT) & self._trains_pixels
        images, inputs, style = self._build_inputs(finisher, photos, paintings, controls, photo_rng, has_patches)
        style.vectors.add_(noise.to(runtime.device).repeat_interleave(weights.group_size, 0))
        with runtime.autocast():
            features, latents = finisher.predict_draft(inputs, [style], controls)
        if self._trains_draft:
            target = sample_teacher(self.teacher, inputs, style.vectors, controls)
            draft_loss = compute_draft_loss(latents, target, inputs.latents, weights.gradient_energy)
            losses["draft"] = weights.draft * draft_loss.mean()
        if not self._trains_pixels:
            return losses
        with runtime.autocast():
            drafts, results = self._render_pixels(finisher, images, inputs, features, latents, style, controls)
        if finisher.config.drafts:  # a content loss against the photo alone would remove the draft's strokes
            photos = photos.lerp(drafts, compute_draft_weight(controls))
        results = _postprocess_images(finisher, results, style, controls, weights.group_size)
        clamped = results + (results.clamp(-1, 1) - results).detach()
        crops = sample_crops(torch.cat([clamped, photos], 1), photos.shape[2] - JITTER, photo_rng).split(3, 1)
        loss = self._perceptual_loss
        actual = loss.extract_features(runtime.move_tensor(crops[0]))
        expected = loss.extract_features(runtime.move_tensor(crops[1]), style=False)
        return losses | {
            "content": weights.content * loss.compute_content_loss(actual, expected, controls).mean(),
            "style": weights.style
            * loss.compute_style_loss(actual, paintings["moments"].to(runtime.device), group_controls).mean(),
            "range": 10 * (results - clamped.detach()).square().mean(),
            "grid": weights.grid * compute_grid_loss(results - images),
        }

    def render_samples(self, network: Student, datasets: Datasets) -> Image.Image:
        finisher, indices = network.finisher, range(SAMPLE_COUNT)
        paintings = datasets["paintings"].read_samples(indices)
        photos = move_pixels(datasets["photos"].read_samples(indices), self.runtime)
        controls, rng, has_patches = (
            photos.new_zeros(SAMPLE_COUNT, 3),
            PerSampleGenerator(indices),
            torch.ones(SAMPLE_COUNT),
        )
        images, inputs, style = self._build_inputs(finisher, photos, paintings, controls, rng, has_patches)
        with self.runtime.autocast():
            features, latents = finisher.predict_draft(inputs, [style], controls)
            _, results = self._render_pixels(finisher, images, inputs, features, latents, style, controls)
        results = _postprocess_images(finisher, results, style, controls, 1)
        return build_contact_sheet(
            {"style": move_pixels(paintings, self.runtime), "content": photos, "result": results}
        )

    def export_model(self, network: Student, directory: Path, card: str) -> None:
        teacher, model = self.teacher, self.recipe.model
        style = msgspec.structs.replace(teacher.config, style_resolution=STYLE_RESOLUTION, defaults=model.defaults)
        networks = get_stored_networks(teacher.denoiser, teacher.autoencoder) | {"finisher": network.finisher}
        write_model(directory, "style", StoredConfig(style, teacher.autoencoder.config, model.finisher), networks, card)

    def _render_pixels(
        self,
        finisher: Finisher,
        images: Tensor,
        inputs: DenoiserInputs,
        features: Tensor,
        latents: Tensor,
        style: StyleConditioning,
        controls: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the decoded drafts and the results. `features` and `latents` are those of `predict_draft`."""
        drafts = images
        if finisher.config.drafts:  # pixel losses would train the denoiser toward the identity
            drafts = finisher.decode_draft(images, inputs.latents, latents.detach(), self.teacher.autoencoder.decode)
            features = features.detach()
        return drafts.float(), finisher(images, drafts, features, inputs.noise, [style], controls).float()

    @torch.no_grad()
    def _build_inputs(
        self,
        finisher: Finisher,
        photos: Tensor,
        columns: Columns,
        controls: Tensor,
        rng: PerSampleGenerator,
        has_patches: Tensor,
    ) -> tuple[Tensor, DenoiserInputs, StyleConditioning]:
        """Return the recoloured photos and the conditions. Each painting has a group of consecutive `photos`."""
        paintings = move_pixels(columns, self.runtime)
        group_size = len(photos) // len(paintings)
        groups = torch.cat(photos.unflatten(0, (-1, group_size)).unbind(1), 2)
        weight_maps, kept = (
            torch.ones_like(groups[None, :1, :1]),
            finisher.compute_identity_weight(controls[::group_size]),
        )
        color_maps = fit_color_maps(groups, [compute_palette(paintings)], weight_maps, True, kept)
        groups = apply_color_maps(groups, color_maps, weight_maps).clamp_(-1, 1)
        images = self.runtime.move_tensor(torch.stack(groups.chunk(group_size, 2), 1).flatten(0, 1))
        with self.runtime.autocast():
            latents = self.teacher.autoencoder.encode(finisher.downscale_images(images))
        shape = (latents.shape[1] + 1, *latents.shape[2:])
        inputs = finisher.build_inputs(latents, controls, lambda: rng.normal(*shape).to(latents.device))
        patch_indexes = [
            PatchIndex(painting[None], woodblock.compute_print_score(vector)) if is_indexed else None
            for painting, vector, is_indexed in zip(paintings, columns["style"], has_patches, strict=True)
        ]
        vectors = self.teacher.denoiser.style.standardize_vectors(columns["style"]).to(latents.device)
        repeated = [patch_index for patch_index in patch_indexes for _ in range(group_size)]
        style = StyleConditioning(vectors.repeat_interleave(group_size, 0), repeated, torch.ones_like(latents[:1, :1]))
        return images, inputs, style

    @functools.cached_property
    def _perceptual_loss(self) -> PerceptualLoss:
        return PerceptualLoss(self.runtime)


def _postprocess_images(
    finisher: Finisher, images: Tensor, style: StyleConditioning, controls: Tensor, group_size: int
) -> Tensor:
    """Match the contrast and gamut of the paintings. Each `group_size` consecutive `images` share statistics."""
    groups, weights = list(images.split(group_size)), compute_contrast_weight(controls[::group_size])
    for index, patch_index in enumerate(style.patch_indexes[::group_size]):
        if patch_index and finisher.config.drafts:
            levels = [torch.cat(level.split(1), 2) for level in contrast.compute_log_contrasts(groups[index])]
            gains = contrast.compute_gains(levels, [(patch_index.contrast, style.weight_map)], weights[index])
            groups[index] = contrast.apply_gains(groups[index], *(torch.cat(x.chunk(group_size, 2)) for x in gains))
    return finisher.map_to_gamut(torch.cat(groups), [style], controls)
