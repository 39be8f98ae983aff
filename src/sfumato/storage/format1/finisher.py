"""The finisher: the local denoiser, distilled to one step, with a head that composites the output pixels.

The denoiser predicts a draft, which approximates the guided diffusion sample. The head adds texture from the painting's
patches, gated against the photo's high-pass band. The guidance scales are inputs, so guidance costs no extra pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.config import Config, PositiveInt
from sfumato.models.layers import Residual, build_subpixel_conv, zero_init
from sfumato.ops.blur import gaussian_blur
from sfumato.ops.color_transfer import compute_luma
from sfumato.storage.format1 import hatching, woodblock_filters
from sfumato.storage.format1.content import add_content_noise, compute_content_condition, upsample
from sfumato.storage.format1.local_denoiser import LocalConfig, LocalDenoiser
from sfumato.storage.format1.patch_index import COARSE_FACTOR, PATCH_SIZE, STRIDE, Bands, PatchIndex, blend_bands

LATENT_FACTOR = 2 * COARSE_FACTOR  # the autoencoder's downsampling factor
DRAFT_NOISE_LEVEL, PLAIN_NOISE_LEVEL = 0.85, 0.6  # of the input latent, with and without `drafts`
DEFAULT_SCALES = (3.0, 1.0)  # style_scale and content_scale
EDGE_THRESHOLD = 0.015
DRAFT_GAIN, ERROR_CORRECTION = 1.2, 0.85  # the weights of the draft's residual and of the autoencoder's error
DRAFT_LOGIT, LUMA_LOGIT = 0.1, 1.25  # the logit of the draft's weight, and its offset for low-pass luma
LOW_CONTRAST = 0.06  # below this high-pass RMS, a region counts as flat and the gates are raised to MIN_GATES
# Gates weight the texture's coarse band, the texture's fine band and the photo's fine band
MIN_GATES, MONOCHROME_GAIN = (0.12, 0.45, 0.0), 1.4  # in flat regions; their multiplier for a monochrome style
MAX_SCALE_GATES, DRAFT_ATTENUATION = (0.55, 1.05, 0.2), 0.6  # at the maximum style_scale; of the draft's fine band
OUTLINE_OPACITY = 0.5  # for prints and drawings, at the default detail
PAPER_WEIGHT = 0.35  # interpolates a drawing's dark low-pass luma towards the paper's
HATCHING_WEIGHT = 0.7  # the fraction of the draft that hatching replaces in a drawing's flat regions
GRAIN_WEIGHT, MAX_GRAIN = 0.7, 0.08  # a print's grain is the texture's fine band, clamped and scaled
CONTRAST_GAIN = 1.2  # above 1, to compensate for the overlap of the pyramid's bands
MIN_GAMUT_WEIGHT, GAMUT_GAIN = 0.2, 0.95  # scale the gamut offsets
PHOTO_COLOR_WEIGHT = 0.55  # the maximum weight of the identity in colour transfer
MAX_FEATURE_GAIN = 1.7  # of the features' standard deviation over the mean style's; sharp paintings stay below it
MIN_CONTROLS, MAX_CONTROLS = (-2.0, -2.0, -1.0), (1.5, 2.0, 1.0)


class FinisherConfig(Config, frozen=True):
    widths: tuple[PositiveInt, PositiveInt] = (48, 16)  # at 1/4 resolution and, without `drafts`, at 1/2
    blocks: tuple[PositiveInt, PositiveInt] = (1, 2)  # before and after the texture input
    ink: bool = False  # adds a layer that darkens the dark side of the photo's edges
    drafts: bool = False  # the denoiser predicts a draft, and contrast matching follows the head

    @property
    def noise_level(self) -> float:
        return DRAFT_NOISE_LEVEL if self.drafts else PLAIN_NOISE_LEVEL

    @property
    def downscale_factor(self) -> int:
        """A draft is predicted at half resolution, so it holds coarse strokes and the patches add the fine ones."""
        return 2 if self.drafts else 1


class DenoiserInputs(NamedTuple):
    """The denoiser's inputs, computed from the photo after colour transfer."""

    latents: Tensor
    content: Tensor
    noise: Tensor  # one channel more than the latents


class StyleConditioning(NamedTuple):
    """One style of a blend."""

    vectors: Tensor  # standardised
    patch_indexes: Sequence[PatchIndex | None]  # for each image
    weight_map: Tensor  # at 1/8 resolution


def encode_controls(style_scale: float, content_scale: float, detail: float) -> Tensor:
    """Return the log2 of each scale over its default, and `detail` mapped to [-1, 1]. The defaults give zeros."""
    scales = (torch.tensor([style_scale, content_scale]) / torch.tensor(DEFAULT_SCALES)).log2()
    return F.pad(scales, (0, 1), value=2 * detail - 1).clamp(torch.tensor(MIN_CONTROLS), torch.tensor(MAX_CONTROLS))


def compute_draft_weight(controls: Tensor, logit_offset: float = 0) -> Tensor:
    """Return the weight of the draft against the photo. It is constant above the default style_scale."""
    return (DRAFT_LOGIT + logit_offset + controls[:, 0].clamp(max=0) - controls[:, 1]).sigmoid().view(-1, 1, 1, 1)


def compute_contrast_weight(controls: Tensor) -> Tensor:
    """Return the strength of contrast matching."""
    return CONTRAST_GAIN * controls[:, 0].exp2().clamp(max=1).view(-1, 1, 1, 1)


class Finisher(nn.Module):
    multiple = 2 * STRIDE * COARSE_FACTOR  # in pixels; aligns tiles with both the latent grid and the patch grid

    def __init__(self, config: FinisherConfig, denoiser: LocalConfig, style_length: int) -> None:
        super().__init__()
        (width, half_width), feature_width = config.widths, denoiser.widths[0]
        self.config, self.denoiser = config, LocalDenoiser(denoiser, style_length)
        coarse_radius = PATCH_SIZE + 5 * STRIDE + 2 * sum(config.blocks) + 7
        self.receptive_field_radius = COARSE_FACTOR * coarse_radius + woodblock_filters.RECEPTIVE_FIELD_RADIUS
        self.dials = zero_init(nn.Linear(len(MAX_CONTROLS), denoiser.embedding))  # embeds the controls
        self.clean = zero_init(nn.Conv2d(2 * denoiser.channels, feature_width, 3, padding=1))  # latents and noise
        self.to_quarter = build_subpixel_conv(feature_width, width, 1)
        self.photo, self.marks = (nn.Conv2d(3 + COARSE_FACTOR**2, width, 1) for _ in range(2))  # band inputs
        self.before, self.after = (nn.Sequential(*(Residual(width) for _ in range(n))) for n in config.blocks)
        self.gates = zero_init(nn.Conv2d(width, 3, 1))
        self.ink = zero_init(nn.Conv2d(width, 1, 1)) if config.ink else None
        if not config.drafts:  # the head predicts the pixels directly
            self.tones = zero_init(nn.Conv2d(width, 3, 3, padding=1))
            self.to_half = build_subpixel_conv(width, half_width, 1)
            self.lines = nn.Conv2d(2, half_width, 4, stride=2, padding=1)  # the input of the two fine bands
            self.last, self.out = Residual(half_width), zero_init(nn.Conv2d(half_width, 4 * 3, 3, padding=1))

    def compute_identity_weight(self, controls: Tensor) -> Tensor:
        """Return the `identity_weight` of `fit_color_maps`: the fraction of the photo's colours that is preserved."""
        return PHOTO_COLOR_WEIGHT * self.config.drafts * (1 - controls[:, 0] / MAX_CONTROLS[0]).clamp(max=1)

    def build_inputs(self, latents: Tensor, controls: Tensor, draw_noise: Callable[[], Tensor]) -> DenoiserInputs:
        content, noise = compute_content_condition(latents, (controls[:, 2] + 1) / 2), draw_noise()
        content = add_content_noise(content, draw_noise()) if self.config.drafts else content
        return DenoiserInputs(latents, content, noise)

    def downscale_images(self, images: Tensor) -> Tensor:
        return F.avg_pool2d(images, self.config.downscale_factor)

    def predict_draft(
        self, inputs: DenoiserInputs, conditionings: Sequence[StyleConditioning], controls: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the denoiser's last features, blended over the styles, and its x0 prediction."""
        net, noise_level = self.denoiser, self.config.noise_level
        noised = inputs.latents.lerp(inputs.noise[:, :-1], noise_level)
        x = net.enter(_to_channels_last(torch.cat([noised, inputs.content], 1)))
        x = x + self.clean(_to_channels_last(torch.cat([inputs.latents, inputs.noise[:, :-1]], 1)))
        embedding = net.time(torch.full_like(controls[:, 0], 1000 * noise_level)) + self.dials(controls)
        parts = [
            net.compute_features(x, embedding + net.style.mlp(conditioning.vectors))
            * _resize_bilinear(conditioning.weight_map, x.shape[2:])
            for conditioning in conditionings
        ]
        features = sum(parts[1:], parts[0])
        return features, noised - noise_level * net.out(features).float()

    def stabilize_style(self, vector: Tensor, controls: Tensor) -> Tensor:
        """Return the standardised `vector` [1, length], scaled towards the mean style until the features are bounded.

        Blurred and upscaled paintings are out of distribution, and increase the features by a factor of 1000.
        """
        noise = torch.randn(1, self.clean.in_channels // 2 + 1, 8, 8, generator=torch.Generator().manual_seed(0))
        noise, weight_map = noise.to(vector.device), vector.new_ones(1, 1, 1, 1)
        inputs = self.build_inputs(0.6 * noise[:, :-1], controls, lambda: noise)

        def compute_feature_std(vector: Tensor) -> Tensor:
            return self.predict_draft(inputs, [StyleConditioning(vector, [None], weight_map)], controls)[0].std()

        limit = MAX_FEATURE_GAIN * compute_feature_std(torch.zeros_like(vector))
        while compute_feature_std(vector) > limit:
            vector = 0.85 * vector
        return vector

    def decode_draft(
        self, images: Tensor, latents: Tensor, draft_latents: Tensor, decode: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Decode `draft_latents`, and subtract most of the autoencoder's reconstruction error on `images`."""
        downscaled = self.downscale_images(images)
        reconstructed, drafts = decode(_to_channels_last(torch.cat([latents, draft_latents]))).chunk(2)
        residual = drafts - downscaled.lerp(reconstructed, ERROR_CORRECTION)
        return upsample(downscaled + DRAFT_GAIN * residual, self.config.downscale_factor)

    def forward(
        self,
        images: Tensor,
        drafts: Tensor,
        features: Tensor,
        noise: Tensor,
        conditionings: Sequence[StyleConditioning],
        controls: Tensor,
        gamut_strength: float = 1.0,
    ) -> Tensor:
        """Return the stylised images. `drafts` is ignored unless `config.drafts` is set."""
        with torch.autocast(controls.device.type, enabled=False):
            photo = Bands.from_images(images)
        x = _resize_bilinear(F.pixel_shuffle(self.to_quarter(features), 2), photo.coarse.shape[2:])
        noise = _resize_bilinear(noise[:, -1:], photo.coarse.shape[2:])
        if self.config.drafts:
            return self._composite_draft(photo, drafts, x, noise, conditionings, controls, gamut_strength)
        return self._predict_pixels(photo, x, noise, conditionings, controls, gamut_strength)

    def _composite_draft(
        self,
        photo: Bands,
        drafts: Tensor,
        x: Tensor,
        noise: Tensor,
        conditionings: Sequence[StyleConditioning],
        controls: Tensor,
        gamut_strength: float,
    ) -> Tensor:
        style_maps = _compute_style_maps(conditionings, photo.coarse.shape[2:])
        monochrome, print_score, drawing_score, paper_luma = style_maps.split(1, 1)
        log_scale, detail = (controls[:, index, None, None, None] for index in (0, 2))
        excess_scale = (log_scale / MAX_CONTROLS[0]).clamp(min=0)  # 0 at the default style_scale, 1 at the maximum
        with torch.autocast(controls.device.type, enabled=False):
            flatness = 1 / (1 + gaussian_blur(F.avg_pool2d(photo.fine.square(), COARSE_FACTOR), 1.5) / LOW_CONTRAST**2)
            draft = Bands.from_images(drafts)
            mask = 1 - (print_score + HATCHING_WEIGHT * drawing_score) * flatness.sqrt()
            draft_weight, luma_weight = (compute_draft_weight(controls, offset) * mask for offset in (0, LUMA_LOGIT))
            residual = draft.coarse - photo.coarse
            coarse = photo.coarse + draft_weight * residual + (luma_weight - draft_weight) * compute_luma(residual)
            darkness = F.relu(paper_luma - gaussian_blur(compute_luma(coarse), 4.0))
            coarse = coarse + PAPER_WEIGHT * drawing_score * darkness
        x = self.before(x + self.photo(_stack_bands(Bands(coarse, photo.fine))))
        texture, x, gates = self._compute_gates(x, coarse, noise, conditionings, controls, gamut_strength)
        floor = (log_scale / 2).exp2() * torch.maximum(flatness * (1 + 0.8 * monochrome), MONOCHROME_GAIN * monochrome)
        gates = gates.maximum(floor * (1 - print_score) * gates.new_tensor(MIN_GATES).view(3, 1, 1))
        gates = gates.lerp(gates.new_tensor(MAX_SCALE_GATES).view(3, 1, 1), excess_scale)
        coarse_gate, fine_gate, photo_gate = gates.split(1, 1)
        edge_gate = F.softplus(self.ink(x).float() - 1) if self.ink else torch.zeros_like(draft_weight)
        weights = (photo_gate, draft_weight * (1 - DRAFT_ATTENUATION * excess_scale), (excess_scale - 1) * edge_gate)
        parts = zip(weights, (photo.fine, draft.fine, _extract_dark_edges(photo)), strict=True)
        fine = functools.reduce(torch.add, (_upsample_coarse(weight) * part for weight, part in parts))
        gated = Bands(coarse_gate * texture.coarse, _upsample_coarse(fine_gate) * texture.fine)
        output = _upsample_coarse(coarse + gated.coarse) + (fine + gated.fine)
        indexes = [index for conditioning in conditionings for index in conditioning.patch_indexes if index]
        has_drawing, has_print = any(x.drawing_score for x in indexes), any(x.print_score for x in indexes)
        if not has_drawing and not has_print:
            return output
        with torch.autocast(controls.device.type, enabled=False):
            luma = _upsample_coarse(compute_luma(photo.coarse)) + photo.fine
            opacity = OUTLINE_OPACITY * (detail + 1) * (1 - excess_scale)
            if has_drawing:
                maps = map(_upsample_coarse, (compute_luma(coarse), paper_luma, gaussian_blur(noise, 3.0)))
                hatching_weight = _upsample_coarse(drawing_score * flatness * (1 - excess_scale))
                output = output + hatching.compute_hatching(*maps) * hatching_weight
                output = woodblock_filters.draw_outlines(output, luma, opacity * _upsample_coarse(drawing_score))
            if has_print:
                blended = _upsample_coarse(coarse) + photo.fine.lerp(draft.fine, _upsample_coarse(draft_weight))
                outlined = woodblock_filters.draw_outlines(woodblock_filters.posterize_images(blended), luma, opacity)
                grain = GRAIN_WEIGHT * texture.fine.clamp(-MAX_GRAIN, MAX_GRAIN)
                grain = grain.lerp(_upsample_coarse(gated.coarse) + gated.fine, excess_scale)
                output = output.lerp(outlined + grain, _upsample_coarse(print_score))
        return output

    def _predict_pixels(
        self,
        photo: Bands,
        x: Tensor,
        noise: Tensor,
        conditionings: Sequence[StyleConditioning],
        controls: Tensor,
        gamut_strength: float,
    ) -> Tensor:
        x = self.before(x + self.photo(_stack_bands(photo)))
        coarse = photo.coarse + self.tones(x) / 4
        texture, x, gates = self._compute_gates(x, coarse, noise, conditionings, controls, gamut_strength)
        fine = _upsample_coarse(gates[:, 1:]) * torch.cat([texture.fine, photo.fine], 1)
        if self.ink:
            fine[:, 1:] -= _upsample_coarse(F.softplus(self.ink(x).float() - 1)) * _extract_dark_edges(photo)
        x = self.last(F.pixel_shuffle(self.to_half(x), 2) + self.lines(_to_channels_last(4 * fine)))
        images = _upsample_coarse(coarse + gates[:, :1] * texture.coarse) + (fine[:, :1] + fine[:, 1:])
        return images.add_(F.pixel_shuffle(self.out(x), 2), alpha=1 / 8)

    def _compute_gates(
        self,
        x: Tensor,
        coarse: Tensor,
        noise: Tensor,
        conditionings: Sequence[StyleConditioning],
        controls: Tensor,
        gamut_strength: float,
    ) -> tuple[Bands, Tensor, Tensor]:
        """Return the synthesised texture, the features conditioned on it, and the 3 gates."""
        with torch.no_grad(), torch.autocast(controls.device.type, enabled=False):
            mapped = self.map_to_gamut(coarse, conditionings, controls, gamut_strength)
            texture = _synthesize_textures(conditionings, mapped, noise)
        x = self.after(x + self.marks(_stack_bands(texture)))
        gates = (self.gates(x).float() / 2 + (controls[:, [0, 0, 2]] / 2 - 0.3)[:, :, None, None]).sigmoid()
        return texture, x, 0.1 + 1.5 * gates

    def map_to_gamut(
        self, images: Tensor, conditionings: Sequence[StyleConditioning], controls: Tensor, gamut_strength: float = 1.0
    ) -> Tensor:
        """Return `images` moved towards the gamut of each style, within its weight map."""
        results = list(images.split(1))
        for conditioning in conditionings if gamut_strength else ():
            weight_map = _resize_bilinear(conditioning.weight_map, images.shape[2:])
            for index, patch_index in enumerate(conditioning.patch_indexes):
                if patch_index:
                    monochrome = patch_index.gamut.monochrome_score
                    if self.config.drafts:
                        weight = MIN_GAMUT_WEIGHT + monochrome + patch_index.print_score
                    else:
                        weight = 2 ** (float(controls[index, 0]) + monochrome)
                    offsets = patch_index.gamut.compute_offsets(images[index, None])
                    weight = GAMUT_GAIN * gamut_strength * min(1, weight)
                    results[index] = results[index].addcmul(offsets, weight_map, value=weight)
        return torch.cat(results)


def _synthesize_textures(conditionings: Sequence[StyleConditioning], coarse: Tensor, noise: Tensor) -> Bands:
    textures = []
    for index in range(len(coarse)):
        inputs = coarse[index, None], noise[index, None]
        layers = [
            (patch_index.synthesize_texture(*inputs), conditioning.weight_map)
            for conditioning in conditionings
            if (patch_index := conditioning.patch_indexes[index])
        ]
        textures.append(layers[0][0] if len(layers) == len(conditionings) == 1 else blend_bands(layers, inputs[0]))
    return Bands(*(torch.cat(parts) for parts in zip(*textures, strict=True)))


def _compute_style_maps(conditionings: Sequence[StyleConditioning], size: Sequence[int]) -> Tensor:
    """Return maps of the monochrome score, print score, drawing score and paper luma, blended over the styles."""
    maps = []
    for _, patch_indexes, weight_map in conditionings:
        rows = [
            (x.gamut.monochrome_score, x.print_score, x.drawing_score, x.paper_luma) if x else (0, 0, 0, 0)
            for x in patch_indexes
        ]
        maps.append(weight_map.new_tensor(rows)[:, :, None, None] * _resize_bilinear(weight_map, size))
    return sum(maps[1:], maps[0])


def _extract_dark_edges(photo: Bands) -> Tensor:
    return F.relu(-photo.fine - EDGE_THRESHOLD)


def _stack_bands(bands: Bands) -> Tensor:
    return _to_channels_last(torch.cat([2 * bands.coarse, 4 * F.pixel_unshuffle(bands.fine, COARSE_FACTOR)], 1))


def _resize_bilinear(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, size, mode="bilinear")


def _upsample_coarse(coarse: Tensor) -> Tensor:
    return upsample(_to_channels_last(coarse), COARSE_FACTOR)


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
