"""The stages of style transfer at the working resolution, on tensors.

Noise and global statistics are computed once. All other operations are local, so large images are processed in tiles.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.device import Runtime
from sfumato.encoders.autoencoders import Autoencoder
from sfumato.encoders.vgg import get_style_length
from sfumato.media.tensors import from_uint8, to_uint8
from sfumato.ops.color_transfer import ColorMap, Palette, apply_color_maps, compute_palette, replace_chroma
from sfumato.ops.tiling import apply_tiled
from sfumato.progress import ProgressCallback, ignore_progress, scale_progress
from sfumato.storage.format1 import postprocessing
from sfumato.storage.format1.config import Request
from sfumato.storage.format1.denoising import denoise_latents
from sfumato.storage.format1.finisher import StyleConditioning
from sfumato.storage.format1.finisher_pass import encode_request, run_finisher
from sfumato.storage.format1.grain import PATCH_SIZE, measure_grain
from sfumato.storage.format1.perceptual_loss import PerceptualLoss
from sfumato.storage.format1.pixel_optimization import optimize_pixels
from sfumato.storage.format1.postprocessing import fit_color_maps
from sfumato.storage.format1.style_features import StyleFeatures

if TYPE_CHECKING:
    from sfumato.storage.format1.style_model import Format1StyleModel

TILE_SIZE = 1200  # in pixels
STATS_RESOLUTION = 1024  # global statistics use about this many pixels, squared


@dataclass(frozen=True)
class Renderer:
    model: "Format1StyleModel"
    decoder: Autoencoder
    runtime: Runtime
    request: Request
    perceptual_loss: PerceptualLoss | None = None  # set for quality best, if the finisher runs
    progress: ProgressCallback = ignore_progress
    noise_offset: Sequence[float] = (0, 0)  # the shift of the noise in pixels: (rows, columns)

    @torch.inference_mode()
    def __call__(self, pixels: Tensor, styles: Sequence[StyleFeatures], weight_maps: Tensor) -> Tensor:
        """`pixels` and the result are uint8 [batch, height, width, 3]. `weight_maps` has a map for each style."""
        photos, weight_maps = pixels.to(self.runtime.device).permute(0, 3, 1, 2), weight_maps.to(self.runtime.device)
        stages = self._plan_stages()
        palettes, color_maps = self._fit_color_maps(photos, styles, weight_maps)
        images, latents = self._encode_photos(photos, weight_maps, color_maps, stages["encode"])
        if "sample" in stages:
            latents = self._sample_latents(latents, styles, weight_maps, stages["sample"])
        if "decode" in stages:
            images = self._decode_latents(latents, images, stages["decode"])
        if "finisher" in stages:
            images = self._run_finisher(images, latents, styles, weight_maps, stages["finisher"])
        if "optimize" in stages:
            self._optimize_pixels(images, photos, styles, weight_maps, stages["optimize"])
        images = self._postprocess_images(images, photos, weight_maps, styles, palettes, stages["postprocess"])
        return images.permute(0, 2, 3, 1).cpu()

    @property
    def _diffusion_steps(self) -> int:
        """The sampler's step count. A finisher replaces the last step."""
        return max(0, self.request.steps - bool(self.model.finisher))

    @property
    def _is_one_step(self) -> bool:
        """Whether only the finisher runs. Its gamut mapping then replaces the final colour transfer."""
        return bool(self.model.finisher) and self.request.steps == 1

    def _plan_stages(self) -> dict[str, ProgressCallback]:
        """Return a progress callback for each stage that runs, weighted by the stage's approximate cost."""
        steps, finisher_steps = self._diffusion_steps, self.request.steps - self._diffusion_steps
        costs = {"encode": 1, "sample": 2 * steps, "decode": 2 * (steps > 0 or not finisher_steps)}
        costs |= {"finisher": 4 * finisher_steps, "optimize": 600 * bool(self.perceptual_loss), "postprocess": 1}
        return {name: scale_progress(self.progress, cost / sum(costs.values())) for name, cost in costs.items() if cost}

    def _fit_color_maps(
        self, photos: Tensor, styles: Sequence[StyleFeatures], weight_maps: Tensor
    ) -> tuple[list[Palette], list[ColorMap]]:
        """Return each layer's target palette, and the colour map from `photos` to it."""
        photo_patches, weight_patches = _to_float(_sample_patches(photos)), _sample_patches(weight_maps)
        palettes = [
            compute_palette(photo_patches, weight_map) if self.request.keep_color else style.palette
            for style, weight_map in zip(styles, weight_patches, strict=True)
        ]
        net = self.model.finisher
        identity_weight = net.compute_identity_weight(encode_request(self.request, photos.device)) if net else 0.0
        return palettes, fit_color_maps(photo_patches, palettes, weight_patches, self._is_one_step, identity_weight)

    def _encode_photos(
        self, photos: Tensor, weight_maps: Tensor, color_maps: Sequence[ColorMap], progress: ProgressCallback
    ) -> list[Tensor]:
        """Return the photos after colour transfer, and the content latents."""
        autoencoder, factor = self.model.autoencoder, self.model.downscale_factor if self._is_one_step else 1

        def encode_tile(photos: Tensor, weight_maps: Tensor) -> list[Tensor]:
            images = _to_float(photos)
            recolored = apply_color_maps(images, color_maps, weight_maps).clamp_(-1, 1)
            return [recolored.half(), self._encode_images(recolored if self.request.start < 1 else images, factor)]

        radius = autoencoder.receptive_field_radius and factor * autoencoder.receptive_field_radius
        return apply_tiled(encode_tile, [photos, weight_maps], factor * autoencoder.factor, radius, TILE_SIZE, progress)

    def _encode_images(self, images: Tensor, factor: int) -> Tensor:
        with self.runtime.autocast():
            return self.model.autoencoder.encode(self.runtime.move_tensor(F.avg_pool2d(images, factor)))

    def _sample_latents(
        self, latents: Tensor, styles: Sequence[StyleFeatures], weight_maps: Tensor, progress: ProgressCallback
    ) -> Tensor:
        settings = msgspec.structs.replace(self.request, steps=self._diffusion_steps)
        layers = list(zip(self._get_vectors(styles), self._downsample_weights(weight_maps), strict=True))
        seeds, noise_offset = [settings.seed] * len(latents), self._get_latent_offset(1)
        return denoise_latents(self.model, self.runtime, latents, layers, settings, seeds, progress, noise_offset)

    def _decode_latents(self, latents: Tensor, photos: Tensor, progress: ProgressCallback) -> Tensor:
        """Decode `latents`, and add the high-frequency edges of `photos`, which the autoencoder loses."""
        edges = postprocessing.select_strong_edges(
            *apply_tiled(lambda x: postprocessing.extract_high_pass(x.float()), [photos], 1, PATCH_SIZE, TILE_SIZE)
        ).half()

        def decode_tile(edges: Tensor, latents: Tensor) -> list[Tensor]:
            with self.runtime.autocast():
                images = self.decoder.decode(self.runtime.move_tensor(latents))
            return [images.add_(edges, alpha=self.request.edges).half()]

        return apply_tiled(
            decode_tile, [edges, latents], self.decoder.factor, self.decoder.receptive_field_radius, TILE_SIZE, progress
        )[0]

    def _run_finisher(
        self,
        images: Tensor,
        latents: Tensor,
        styles: Sequence[StyleFeatures],
        weight_maps: Tensor,
        progress: ProgressCallback,
    ) -> Tensor:
        net, factor, autoencoder = self.model.finisher, self.model.downscale_factor, self.model.autoencoder
        assert net and autoencoder.receptive_field_radius
        if factor > 1 and not self._is_one_step:
            tiling = factor * autoencoder.factor, factor * autoencoder.receptive_field_radius, TILE_SIZE
            (latents,) = apply_tiled(lambda x: [self._encode_images(x.float(), factor)], [images], *tiling)
        conditionings = self._build_conditionings(styles, weight_maps, len(images))
        noise_offset = self._get_latent_offset(factor)
        decoder = self.decoder if net.config.drafts and self._is_one_step else None
        return run_finisher(
            net, decoder, self.runtime, images, latents, conditionings, self.request, progress, noise_offset
        )

    def _optimize_pixels(
        self,
        images: Tensor,
        photos: Tensor,
        styles: Sequence[StyleFeatures],
        weight_maps: Tensor,
        progress: ProgressCallback,
    ) -> None:
        net, request, image_progress = self.model.finisher, self.request, scale_progress(progress, 1 / len(photos))
        assert net and self.perceptual_loss
        conditionings = self._build_conditionings(styles, weight_maps, 1)
        controls = encode_request(request, images.device)
        map_gamut = functools.partial(
            net.map_to_gamut, conditionings=conditionings, controls=controls, gamut_strength=request.gamut_strength
        )
        for image, photo in zip(images.split(1), photos.split(1), strict=True):
            inputs = image, _to_float(photo), styles, weight_maps
            image.copy_(optimize_pixels(self.perceptual_loss, map_gamut, *inputs, request, image_progress))

    def _build_conditionings(
        self, styles: Sequence[StyleFeatures], weight_maps: Tensor, batch_size: int
    ) -> list[StyleConditioning]:
        finisher, device, conditionings = self.model.finisher, weight_maps.device, []
        assert finisher
        controls = encode_request(self.request, device)
        key = finisher, device, *controls[0].tolist()
        layers = zip(styles, self._get_vectors(styles), self._downsample_weights(weight_maps), strict=True)
        for style, vector, weight_map in layers:
            if key not in style.stable_vectors:
                standardized = self.model.denoiser.style.standardize_vectors(vector[None])
                style.stable_vectors[key] = finisher.stabilize_style(standardized, controls)
            vectors = style.stable_vectors[key].expand(batch_size, -1)
            conditionings.append(StyleConditioning(vectors, [style.get_patch_index(device)] * batch_size, weight_map))
        return conditionings

    def _get_vectors(self, styles: Sequence[StyleFeatures]) -> list[Tensor]:
        resolution, length = self.model.config.style_resolution, get_style_length(self.model.config.vgg_stages)
        return [style.tensors[f"vgg.{resolution}"][:length].to(self.runtime.device) for style in styles]

    def _downsample_weights(self, weight_maps: Tensor) -> list[Tensor]:
        return [F.avg_pool2d(weight_map, self.model.autoencoder.factor) for weight_map in weight_maps]

    def _get_latent_offset(self, factor: int) -> list[int]:
        step = self.model.size_multiple // (factor * self.model.autoencoder.factor)
        return [round(offset / self.model.size_multiple) * step for offset in self.noise_offset]

    def _postprocess_images(
        self,
        images: Tensor,
        photos: Tensor,
        weight_maps: Tensor,
        styles: Sequence[StyleFeatures],
        palettes: Sequence[Palette],
        progress: ProgressCallback,
    ) -> Tensor:
        request = self.request
        strength = 1.0 if request.keep_color and self.model.finisher else 0.0 if self._is_one_step else request.palette
        patches, weight_patches = _sample_patches(images), _sample_patches(weight_maps)
        color_maps = fit_color_maps(patches.float(), palettes, weight_patches) if strength else []

        def transfer_colors(images: Tensor, weight_maps: Tensor) -> Tensor:
            return images.lerp(apply_color_maps(images, color_maps, weight_maps), strength) if strength else images

        inputs = [images, photos, weight_maps]
        if request.grain:
            spectrum = measure_grain(transfer_colors(patches.float(), weight_patches))
            kernels = postprocessing.build_grain_kernels([style.grain_spectrum for style in styles], spectrum)
            inputs.append(postprocessing.sample_grain_noise(images.shape[2:], request.seed))

        def postprocess_tile(
            images: Tensor, photos: Tensor, weight_maps: Tensor, noise: Tensor | None = None
        ) -> list[Tensor]:
            images = transfer_colors(images.float(), weight_maps)
            if noise is not None:
                images.add_(postprocessing.synthesize_grain(noise, kernels, weight_maps), alpha=request.grain)
            return [to_uint8(replace_chroma(images, _to_float(photos)) if request.keep_color else images)]

        return apply_tiled(postprocess_tile, inputs, 1, PATCH_SIZE, TILE_SIZE, progress)[0]


def _sample_patches(images: Tensor) -> Tensor:
    """Return evenly spread patches as one image of at most about `STATS_RESOLUTION` squared pixels."""
    step = PATCH_SIZE * math.ceil(math.sqrt(images.shape[-2] * images.shape[-1]) / STATS_RESOLUTION)
    if step == PATCH_SIZE:
        return images
    patches = images.unfold(-2, PATCH_SIZE, step).unfold(-2, PATCH_SIZE, step)  # [..., rows, columns, patch, patch]
    return patches.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def _to_float(photos: Tensor) -> Tensor:
    return from_uint8(photos.permute(0, 2, 3, 1).contiguous())
