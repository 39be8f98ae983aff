"""Distillation of a style denoiser's guided sampling into one pass, with content, style and adversarial losses."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from sfumato.config import Config, NonNegativeFloat, NonNegativeInt, PositiveInt
from sfumato.data.augmentation import adjust_color, crop_randomly, reduce_resolution, sample_color_jitter
from sfumato.data.crops import CropConfig
from sfumato.data.prepare import Datasets
from sfumato.device import Runtime
from sfumato.diffusion.guidance import damp_low_frequencies
from sfumato.diffusion.processes import NoiseLevel
from sfumato.diffusion.samplers import sample
from sfumato.encoders import dino
from sfumato.encoders.vgg import STAGES, Vgg, load_vgg
from sfumato.errors import SfumatoError
from sfumato.models.one_step_stylizer import CONTENT_SCALE_RANGE, STYLE_SCALE_RANGE, OneStepConfig, OneStepStylizer
from sfumato.models.style_denoiser import StyleCondition, StyleDenoiser
from sfumato.ops.content_condition import extract_content
from sfumato.rng import PerSampleGenerator
from sfumato.storage.autoencoders import check_same_space
from sfumato.storage.model_directory import read_weights
from sfumato.storage.style_model import SamplingConfig, StyleModel
from sfumato.training import losses
from sfumato.training.adversarial import (
    Adversary,
    FeatureDiscriminator,
    PixelDiscriminator,
    add_adversarial_losses,
    compute_ramp,
)
from sfumato.training.config import Recipe
from sfumato.training.pixels import build_pixel_spec, check_crop_sizes, move_pixels, render_style_samples
from sfumato.training.task import Batch, Losses

DISTILLATION_STAGE_WEIGHTS = (0.1, 0.2, 0.35, 0.35)  # of the VGG stages
DINO_LAYERS = (3, 6, 9)
MAX_GRADIENT_RATIO = 2.5  # of a sample's gradient norm to the median
SELF_STYLE_PROBABILITY = 0.0125  # of a photo that is its own style
BLURRED_STYLE_PROBABILITY = 0.05  # of a style that imitates a small or blurred painting
BLUR_FACTORS = (2, 2, 2, 3, 3, 3, 4, 4, 6, 12, 40, 320)


class OneStepLossConfig(Config, frozen=True):
    """The weights at the default guidance scales. A `coarse` loss is computed at half size."""

    distillation: NonNegativeFloat = 1.5  # the VGG distance to the teacher's image
    color: NonNegativeFloat = 1.0  # the L1 distance to it, on the means of 8 x 8 blocks
    content: NonNegativeFloat = 0.15
    coarse_content: NonNegativeFloat = 0.3
    sliced_wasserstein: NonNegativeFloat = 1.0
    moments: NonNegativeFloat = 0.5
    coarse_moments: NonNegativeFloat = 0.2
    nearest_neighbor: NonNegativeFloat = 0.5
    out_of_range: NonNegativeFloat = 2.0  # on pixel values outside [-1, 1]
    pixel_adversarial: NonNegativeFloat = 0.2  # the norms of these gradients, relative to that of the terms above
    vgg_adversarial: NonNegativeFloat = 0.3
    dino_adversarial: NonNegativeFloat = 0.3
    adversarial_start_step: NonNegativeInt = 150  # after the decoder's warm-up; until then only discriminators train
    adversarial_ramp_steps: NonNegativeInt = 400


class OneStepModelConfig(Config, frozen=True):
    one_step: OneStepConfig
    defaults: SamplingConfig


class OneStepRecipe(Recipe, tag="one-pass", frozen=True):
    teacher: str  # a model of the recipe `style`
    model: OneStepModelConfig
    photos: CropConfig
    loss: OneStepLossConfig
    teacher_steps: PositiveInt = 4
    guidance_gain: NonNegativeFloat = 1.0  # multiplies the teacher's style guidance
    decoder_warmup_steps: NonNegativeInt = 1000  # in which a new decoder only imitates the autoencoder's

    def __post_init__(self) -> None:
        check_crop_sizes(self.paintings, self.photos)


class Controls(NamedTuple):
    """Each is [batch]."""

    detail: Tensor
    content_scale: Tensor
    style_scale: Tensor


class StudentWithDiscriminators(nn.Module):
    warmup_steps: Tensor  # of the decoder; in the checkpoint, because a fine-tuned student has none

    def __init__(self, student: OneStepStylizer, config: OneStepLossConfig, warmup_steps: int) -> None:
        super().__init__()
        condition_dim, vgg_widths = student.denoiser.config.embedding_dim, [width for width, _ in STAGES[1:4]]
        discriminators = {
            "pixel": PixelDiscriminator(condition_dim),
            "vgg": FeatureDiscriminator(vgg_widths, condition_dim),
            "dino": FeatureDiscriminator([dino.WIDTH] * len(DINO_LAYERS), condition_dim),
        }
        self.weights = {name: getattr(config, f"{name}_adversarial") for name in discriminators}
        self.student = student
        for parameter in (student.denoiser.null_token, student.denoiser.null_vector):  # one pass uses no null style
            parameter.requires_grad_(False)
        self.discriminators = nn.ModuleDict({name: x for name, x in discriminators.items() if self.weights[name]})
        self.register_buffer("warmup_steps", torch.tensor(warmup_steps))


class OneStepTask:
    def __init__(self, recipe: OneStepRecipe, runtime: Runtime) -> None:
        self.recipe, self.runtime, self.teacher_model = recipe, runtime, StyleModel.load(recipe.teacher)
        if not isinstance(teacher := self.teacher_model.denoiser, StyleDenoiser):
            raise SfumatoError(f"teacher={recipe.teacher} is an ArtFusion model: give a model of the recipe 'style'")
        self.teacher, self.autoencoder = (
            runtime.move_module(teacher),
            runtime.move_module(self.teacher_model.autoencoder),
        )
        self.dataset_specs = {
            "paintings": build_pixel_spec(recipe.paintings),
            "photos": build_pixel_spec(recipe.photos),
        }

    def build_network(self, datasets: Datasets, initial_model: str | None) -> StudentWithDiscriminators:
        student = OneStepStylizer(self.teacher.config, self.recipe.model.one_step)
        student.denoiser.load_state_dict(self.teacher.state_dict())
        if initial_model:
            check_same_space(initial_model, self.autoencoder)
            read_weights(initial_model, "one_step", student)
        return StudentWithDiscriminators(
            student, self.recipe.loss, 0 if initial_model else self.recipe.decoder_warmup_steps
        )

    def compute_losses(self, network: StudentWithDiscriminators, batch: Batch) -> Losses:
        runtime, rng, config, (photos, styles) = self.runtime, batch.rng, self.recipe.loss, self._sample_images(batch)
        with torch.no_grad(), runtime.autocast():
            style_latents = self.autoencoder.encode(styles).float()
        if (step := batch.step - int(network.warmup_steps)) < 0:
            return self._compute_warmup_losses(network, style_latents)

        controls, noise = sample_controls(rng, runtime.device), rng.normal(*style_latents.shape[1:]).to(runtime.device)
        condition = extract_content(photos, controls.detail)
        with torch.no_grad(), runtime.autocast():
            style = self.teacher.style_encoder(style_latents)
            latents = self.sample_teacher(noise, condition.content, style, controls, rng)
            target = self.autoencoder.decode(runtime.move_tensor(latents)).float().clamp(-1, 1)
        with runtime.autocast():
            output = network.student(noise, condition, *controls, style_latents)

        ramp = compute_ramp(step, config.adversarial_start_step, config.adversarial_ramp_steps)
        style_vector = F.normalize(style.vector.float()) * style.vector.shape[1] ** 0.5
        adversaries = {
            f"{name}_discriminator": Adversary(
                discriminator,
                ramp * network.weights[name],
                functools.partial(self._extract_discriminator_inputs, name, rng),
                style_vector,
            )
            for name, discriminator in network.discriminators.items()
        }
        generator = torch.Generator().manual_seed(int(rng.randint(2**32)[0]))
        compute_losses = functools.partial(self._compute_image_losses, target, photos, styles, controls, generator)
        return add_adversarial_losses(output, styles, compute_losses, adversaries, runtime, MAX_GRADIENT_RATIO)

    def sample_teacher(
        self, noise: Tensor, content: Tensor, style: StyleCondition, controls: Controls, rng: PerSampleGenerator
    ) -> Tensor:
        """Return the latents of `sample_style_latents`, but with controls per sample and all branches in one pass."""
        config, count = self.teacher_model.config, len(noise)
        has_style = torch.arange(3 * count, device=noise.device) < 2 * count
        style = self.teacher.drop_style(StyleCondition(*(torch.cat([x] * 3) for x in style)), has_style)
        content, detail = (torch.cat([x, torch.zeros_like(x), x]) for x in (content, controls.detail))
        content_weight, style_weight = ((scale - 1).view(-1, 1, 1, 1) for scale in controls[1:])

        def denoise(x: Tensor, level: NoiseLevel) -> Tensor:
            velocities, _ = self.teacher(
                torch.cat([x] * 3), torch.full_like(detail, level.sigma), content, detail, style
            )
            both, style_only, content_only = velocities.chunk(3)
            offset = self.recipe.guidance_gain * style_weight * (both - content_only)
            offset = damp_low_frequencies(offset, config.low_frequency_weight)
            return config.process.predict_x0(x, both + content_weight * (both - style_only) + offset, level)

        levels = config.process.get_levels(self.recipe.teacher_steps)
        return sample(denoise, noise, levels, lambda: rng.normal(*noise.shape[1:]).to(noise), config.defaults.sampler)

    def render_samples(self, network: StudentWithDiscriminators, datasets: Datasets) -> Image.Image:
        return render_style_samples(self._build_model(network), datasets, self.runtime)

    def export_model(self, network: StudentWithDiscriminators, directory: Path, card: str) -> None:
        self._build_model(network).save(directory, card)

    def _build_model(self, network: StudentWithDiscriminators) -> StyleModel:
        config = msgspec.structs.replace(self.teacher_model.config, defaults=self.recipe.model.defaults)
        return StyleModel(config, self.autoencoder, self.teacher, network.student, self.teacher_model.super_resolution)

    def _sample_images(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return augmented crops of the photos and of the styles."""
        runtime, rng, size = self.runtime, batch.rng, self.recipe.paintings.crop_size
        photos = crop_randomly(move_pixels(batch.read_columns("photos"), runtime), size, rng, (0.65, 1.3))
        photos = adjust_color(photos, 0.3 * sample_color_jitter(rng, 0.5))
        styles = crop_randomly(move_pixels(batch.read_columns(), runtime), size, rng, (1.0, 1.5))
        styles = adjust_color(styles, sample_color_jitter(rng, 0.4))
        factors, (blur_draw, self_draw) = torch.tensor(BLUR_FACTORS)[rng.randint(len(BLUR_FACTORS))], rng.uniform(2).T
        if (is_blurred := blur_draw < BLURRED_STYLE_PROBABILITY).any():
            styles[is_blurred] = reduce_resolution(styles[is_blurred], factors[is_blurred], size)
        styles = torch.where(self_draw.to(runtime.device).view(-1, 1, 1, 1) < SELF_STYLE_PROBABILITY, photos, styles)
        return runtime.move_tensor(photos), runtime.move_tensor(styles)

    def _compute_warmup_losses(self, network: StudentWithDiscriminators, latents: Tensor) -> Losses:
        with self.runtime.autocast():
            loss = F.l1_loss(network.student.decoder(latents), self.autoencoder.decode(latents).float())
        unused = torch.stack([parameter.sum() for parameter in network.parameters()])  # all need a gradient
        return {"decoder_imitation": loss + 0 * unused.sum()}

    def _compute_image_losses(
        self,
        target: Tensor,
        photos: Tensor,
        styles: Tensor,
        controls: Controls,
        generator: torch.Generator,
        output: Tensor,
    ) -> Losses:
        """The content and style weights follow `controls`, so that the controls keep their effect."""
        features, target_features, photo_features, style_features = map(self._run_vgg, (output, target, photos, styles))
        coarse, coarse_photo, coarse_style = (self._run_vgg(F.avg_pool2d(x, 2)) for x in (output, photos, styles))
        content_weight = controls.content_scale**2 * (0.3 + 1.4 * controls.detail)
        style_weight = (controls.style_scale / 3) ** 0.8
        distances = map(losses.compute_feature_distance, features, target_features)
        sliced = functools.partial(losses.compute_sliced_wasserstein_distance, generator=generator)
        nearest = functools.partial(losses.compute_nearest_neighbor_distance, generator=generator)
        content, moments = losses.compute_content_distance, losses.compute_moment_distance
        with self.runtime.autocast():
            terms = {
                "distillation": torch.stack([*map(torch.mul, distances, DISTILLATION_STAGE_WEIGHTS)]).sum(0),
                "color": F.avg_pool2d(output - target, 8).abs(),
                "content": content_weight * _average_loss(content, features[2:], photo_features[2:]),
                "coarse_content": content_weight * _average_loss(content, coarse[2:], coarse_photo[2:]),
                "sliced_wasserstein": style_weight
                * _average_loss(sliced, [output, *features], [styles, *style_features]),
                "moments": style_weight * _average_loss(moments, features, style_features),
                "coarse_moments": style_weight * _average_loss(moments, coarse[1:3], coarse_style[1:3]),
                "nearest_neighbor": style_weight * nearest(features[2], style_features[2]),
                "out_of_range": F.relu(output.abs() - 1),
            }
        return {name: getattr(self.recipe.loss, name) * term.mean() for name, term in terms.items()}

    def _extract_discriminator_inputs(self, name: str, rng: PerSampleGenerator, images: Tensor) -> list[Tensor]:
        """A feature discriminator sees a random crop of 88% to 100% of the image, at a reduced size."""
        if name == "pixel":
            return [images]
        source_size = images.shape[2]
        size = round(0.55 * source_size) if name == "vgg" else round(source_size / 20) * dino.PATCH_SIZE
        images = crop_randomly(images, size, rng, (0.88 * source_size / size, source_size / size), 0.0)
        with self.runtime.autocast():
            return self._run_vgg(images)[1:] if name == "vgg" else self._dino.extract_feature_maps(images, DINO_LAYERS)

    def _run_vgg(self, images: Tensor) -> list[Tensor]:
        with self.runtime.autocast():
            features: list[Tensor] = self._vgg(self.runtime.move_tensor(images))
        return features

    @functools.cached_property
    def _vgg(self) -> Vgg:
        return self.runtime.move_module(load_vgg(losses.VGG_STAGE_COUNT))

    @functools.cached_property
    def _dino(self) -> dino.Dino:
        return self.runtime.move_module(dino.Dino()).requires_grad_(False)


def sample_controls(rng: PerSampleGenerator, device: torch.device) -> Controls:
    """Draw each control at its default, or else from its range: `detail` uniformly and the scales log-uniformly."""
    (detail, content, style), is_default = rng.uniform(3).T, rng.uniform(3) < torch.tensor([0.4, 0.6, 0.4])
    pairs = (content, CONTENT_SCALE_RANGE), (style, STYLE_SCALE_RANGE)
    values = torch.stack([0.1 + 0.85 * detail, *(low * (high / low) ** x for x, (low, high) in pairs)], 1)
    return Controls(*torch.where(is_default, torch.tensor([0.5, 1.0, 3.0]), values).to(device).T)


def _average_loss(
    loss: Callable[[Tensor, Tensor], Tensor], maps: Sequence[Tensor], targets: Sequence[Tensor]
) -> Tensor:
    return torch.stack([*map(loss, maps, targets)]).mean(0)
