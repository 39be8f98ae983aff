"""The text-to-image pipeline: encode the text, sample, decode, resize, repaint and composite."""

import functools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import msgspec
import numpy as np
import torch
from PIL import Image

from sfumato import __version__
from sfumato.device import Runtime
from sfumato.encoders.t5 import TextConfig, TextEncoder, get_text_width, pad_features
from sfumato.errors import SfumatoError
from sfumato.hub import restrict_to_cache
from sfumato.media.files import get_source_name
from sfumato.media.reading import ImageLike, read_opaque_image
from sfumato.media.sizes import scale_to_longer_side
from sfumato.media.tensors import to_images, to_tensor
from sfumato.media.writing import METADATA_KEY, check_output_type, convert_output
from sfumato.pipelines.masks import as_layers
from sfumato.pipelines.paint_options import MAX_SIZE, PaintRequest, resolve_options
from sfumato.pipelines.paint_options import Options as Options
from sfumato.pipelines.prompts import read_stored_prompt
from sfumato.pipelines.stages import InitialImage, decode_latents, sample_base, sample_latents, sample_upscaler
from sfumato.progress import ProgressCallback, ignore_progress, scale_progress
from sfumato.storage.model_directory import ModelSource, resolve_model
from sfumato.storage.paint_model import LatentStage, PaintModel, StageInputs

if TYPE_CHECKING:
    from sfumato.pipelines.stylizer import Stylizer

BATCH_SIZE = 8
MAX_UPSCALER_INPUT = 256  # the longest side that a local upscaler accepts
MAX_VARIATION_COUNT = 1000

log = logging.getLogger(__name__)


class PaintResult(NamedTuple):
    image: Image.Image
    base_image: Image.Image | None  # the output of a cascade's first stage


class Painter:
    """Paints images from text. Bad input raises `SfumatoError`."""

    def __init__(self, model: PaintModel, runtime: Runtime, name: str = "") -> None:
        self.model, self.name = model, name
        self._set_runtime(runtime)

    @classmethod
    def from_pretrained(
        cls,
        model: ModelSource = "paint",
        device: str | torch.device | None = None,
        upscaler: ModelSource | None = None,
        *,
        revision: str | None = None,
        local_files_only: bool = False,
    ) -> "Painter":
        """Load a bundled model by name, a model directory or a hub id.

        Args:
            upscaler: another model, which supplies a cascade's second stage.
            revision: the branch, tag or commit of the hub id `model`.
            local_files_only: never download anything. The text encoder must be cached already.
        """
        runtime, name = Runtime.from_device(device), get_source_name(model)
        with restrict_to_cache(local_files_only):
            loaded = PaintModel.load(resolve_model(model, revision, local_files_only))
            if upscaler is not None:
                if not (stage := PaintModel.load(upscaler).upscaler):
                    raise SfumatoError(f"{upscaler} has no upscaler")
                loaded, name = PaintModel(loaded.first, stage), f"{name}+{get_source_name(upscaler)}"
            painter = cls(loaded, runtime, name)
            if local_files_only:
                painter.load_text_encoders()
        return painter

    def load_text_encoders(self) -> None:
        """Load the text encoders now instead of on first use."""
        for encoder in self._encoders.values():
            encoder.encode([""])

    def to(self, device: str | torch.device) -> "Painter":
        """Move the networks to `device`, and return self."""
        self._set_runtime(Runtime.from_device(device))
        return self

    def __call__(
        self,
        prompt: str,
        *,
        output_type: str = "pil",
        callback: ProgressCallback | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return an image of `prompt`.

        Args:
            prompt: English text.
            output_type: "pil", "np", "pt" or "bytes".
            callback: Receives each fraction of the work as it is completed; the fractions sum to 1.
            options: See `Options`.
        """
        return self.batch([prompt], output_type=output_type, callback=callback, **options)[0]

    def batch(
        self,
        prompts: Sequence[str],
        *,
        output_type: str = "pil",
        callback: ProgressCallback | None = None,
        **options: Unpack[Options],
    ) -> list[Any]:
        """Return an image for each prompt. Image i has the seed `seed` + i, and is the same as it would be alone."""
        check_output_type(output_type)
        request = self.resolve_options(**options)
        callback = scale_progress(callback or ignore_progress, 1 / max(1, len(prompts)))
        results = self.generate(request, prompts, range(request.seed, request.seed + len(prompts)), callback)
        return [convert_output(result.image, output_type) for result in results]

    def create_variations(
        self, image: ImageLike, prompt: str | None = None, count: int = 4, **options: Any
    ) -> list[Any]:
        """Return `count` variations of `image`. `prompt` defaults to its stored one; `options` are as in `batch`."""
        if not isinstance(count, int) or not 1 <= count <= MAX_VARIATION_COUNT:
            raise SfumatoError(f"count must be from 1 to {MAX_VARIATION_COUNT}, got {count!r}")
        return self.batch([read_stored_prompt(image) if prompt is None else prompt] * count, image=image, **options)

    def stream(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        callback: ProgressCallback = ignore_progress,
        **options: Unpack[Options],
    ) -> Iterator[PaintResult]:
        """Yield each result as it is completed. Each reports a total of 1 to `callback`."""
        return self.generate(self.resolve_options(**options), prompts, seeds, callback)

    def resolve_options(self, **options: Unpack[Options]) -> PaintRequest:
        """Validate `options`, fill in the model's defaults, and read the image, mask and style."""
        request = resolve_options(self.model, options)
        if request.negative_prompt:
            self.check_prompt(request.negative_prompt)
        return request if request.style is None else replace(request, style=self.stylizer.encode_layers(request.style))

    def generate(
        self, request: PaintRequest, prompts: Sequence[str], seeds: Sequence[int], callback: ProgressCallback
    ) -> Iterator[PaintResult]:
        """`stream` for a resolved request."""
        if not request.model.first:
            raise SfumatoError(f"{self.name} is only an upscaler: give it an image, or use it after a base model")
        if isinstance(prompts, str) or len(prompts) != len(seeds):
            raise SfumatoError("prompts must be a list with a seed for each: for one prompt, call the painter itself")
        self.resolve_options(seed=max(seeds, default=0))
        for prompt in dict.fromkeys(prompts):
            self.check_prompt(prompt)
        step_fraction = 0.9 / sum(stage.config.defaults.steps for stage in request.model.stages)
        for start in range(0, len(prompts), BATCH_SIZE):
            batch = prompts[start : start + BATCH_SIZE], seeds[start : start + BATCH_SIZE]
            samples = self._sample_squares(request, *batch, functools.partial(callback, len(batch[0]) * step_fraction))
            for prompt, seed, (square, base_image) in zip(*batch, samples, strict=True):
                result = PaintResult(self._resize_and_repaint(request, square, seed), base_image)
                for image in filter(None, result):
                    _attach_metadata(image, self.build_metadata(request, prompt, seed))
                callback(0.1)
                yield result

    @torch.inference_mode()
    def upscale(self, source: ImageLike, prompt: str | None = None, **options: Unpack[Options]) -> Image.Image:
        """Run a cascade's second stage on the image `source`, with the sampling options of a call."""
        if unused := [key for key in ("size", "aspect", "image", "style") if options.get(key) is not None]:
            raise SfumatoError(f"upscale does not accept {unused[0]}")
        if not self.model.upscaler:
            raise SfumatoError(f"{self.name} has no upscaler: use the model cascade")
        request, image = resolve_options(PaintModel(upscaler=self.model.upscaler), options), read_opaque_image(source)
        assert request.model.upscaler
        config = request.model.upscaler.config
        side, is_local = config.side // config.factor, config.denoiser.local
        if max(image.size) > MAX_UPSCALER_INPUT if is_local else image.size != (side, side):
            limit = f"at most {MAX_UPSCALER_INPUT} px a side" if is_local else f"{side} x {side} px"
            raise SfumatoError(f"this upscaler takes {limit}, got {image.width} x {image.height}")
        if prompt is None:
            inputs = StageInputs(torch.zeros(1, 1, get_text_width(config.text)), [request.seed], self.runtime)
        else:
            self.check_prompt(prompt)
            inputs = self._encode_prompts(config.text, request, [prompt], [request.seed])
        (result,) = to_images(sample_upscaler(request.model.upscaler, inputs, to_tensor(image)))
        metadata = self.build_metadata(replace(request, size=result.size), prompt, request.seed)
        _attach_metadata(result, metadata | {"upscaled": get_source_name(source)})
        return result

    def check_prompt(self, prompt: str) -> None:
        """Refuse a prompt without a readable word, and warn about unknown characters and truncation."""
        if not isinstance(prompt, str) or not prompt.strip():
            raise SfumatoError(f"a prompt must say what to paint, got {prompt!r}")
        for encoder in self._encoders.values():
            tokens, limit, tokenizer = encoder.tokenize([prompt])[0][:-1], encoder.config.tokens - 1, encoder.tokenizer
            if not any(character.isalnum() for character in tokenizer.decode(tokens)):
                raise SfumatoError(f"the model finds no word that it can read in {prompt[:80]!r}: write in English")
            if tokenizer.token_to_id("<unk>") in tokens:
                log.warning("The model cannot read some characters of %r", prompt[:80])
            if len(tokens) > limit:
                rest = tokenizer.decode(tokens[limit : limit + 20])
                log.warning("The prompt has %d tokens, past the limit of %d: cut at %r", len(tokens), limit, rest)

    def build_metadata(self, request: PaintRequest, prompt: str | None, seed: int) -> dict[str, Any]:
        """Return the settings that repeat an image."""
        metadata: dict[str, Any] = {"version": __version__, "model": self.name, "prompt": prompt, "seed": int(seed)}
        metadata |= {"quality": request.quality, "size": request.size, **request.file_names}
        metadata["stages"] = [msgspec.to_builtins(stage.config.defaults) for stage in request.model.stages]
        if request.dpi:
            metadata["dpi"] = request.dpi
        if request.negative_prompt:
            metadata["negative_prompt"] = request.negative_prompt
        if request.image:
            metadata["strength"] = request.strength
        if request.style is not None:
            metadata["style"] = "+".join(getattr(layer.style, "name", "self") for layer in as_layers(request.style))
        return metadata

    @functools.cached_property
    def stylizer(self) -> "Stylizer":
        """The default style model on the same device, which repaints enlarged images and applies `style`."""
        from sfumato import Stylizer

        return Stylizer.from_pretrained(device=self.runtime.device)

    def _set_runtime(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._encoders = {stage.config.text: TextEncoder(stage.config.text, runtime) for stage in self.model.stages}
        vars(self).pop("stylizer", None)
        for stage in self.model.stages:
            runtime.move_module(stage.network)
        if isinstance(self.model.first, LatentStage):
            runtime.move_module(self.model.first.autoencoder)

    def _encode_prompts(
        self, config: TextConfig, request: PaintRequest, prompts: Sequence[str], seeds: Sequence[int]
    ) -> StageInputs:
        encoder, count = self._encoders[config], len(prompts)
        text = pad_features(encoder.encode([*prompts, *filter(None, [request.negative_prompt])]))
        negative_text = text[count:].expand(count, -1, -1) if request.negative_prompt else None
        token_ids = encoder.tokenize(prompts, truncate=True)
        return StageInputs(text[:count], seeds, self.runtime, negative_text, request.aspect, token_ids)

    @torch.inference_mode()
    def _sample_squares(
        self, request: PaintRequest, prompts: Sequence[str], seeds: Sequence[int], on_step: Callable[[], object]
    ) -> list[PaintResult]:
        """Return squares at the model's resolution."""
        first, upscaler = request.model.first, request.model.upscaler
        assert first
        inputs = {
            config: replace(self._encode_prompts(config, request, prompts, seeds), on_step=on_step)
            for config in self._encoders
        }
        if isinstance(first, LatentStage):
            latents = sample_latents(first, inputs[first.config.text], _prepare_initial_image(request))
            return [PaintResult(image, None) for image in to_images(decode_latents(first, self.runtime, latents))]
        base = sample_base(first, inputs[first.config.text])
        images = sample_upscaler(upscaler, inputs[upscaler.config.text], base) if upscaler else base
        return list(map(PaintResult, to_images(images), to_images(base)))

    def _resize_and_repaint(self, request: PaintRequest, square: Image.Image, seed: int) -> Image.Image:
        """Resize a sampled square to the output size, repaint it if needed, and restore the pixels outside the mask."""
        original, mask, lanczos = request.image, request.mask, Image.Resampling.LANCZOS
        if original and not request.strength:
            return original.copy()
        size = scale_to_longer_side(request.size, min(MAX_SIZE, max(request.size)))
        if original:
            image = square.resize(size, lanczos)
        else:  # an aspect ratio past the model's limit is cropped, not stretched
            stretch = size[0] / size[1] / request.aspect
            left, top = (square.width * (1 - min(1, fraction)) / 2 for fraction in (stretch, 1 / stretch))
            image = square.resize(size, lanczos, (left, top, square.width - left, square.height - top))
        if request.needs_repaint:
            # A mirrored 2 x 2 tiling has strokes at their sampled size. The enlarged image would be a blurred style.
            tiling = np.pad(np.asarray(square), ((0, square.height), (0, square.width), (0, 0)), "reflect")
            image = self.stylizer(image, Image.fromarray(tiling) if request.style is None else request.style, seed=seed)
        if original and mask:
            image = Image.composite(image.resize(original.size, lanczos).convert(original.mode), original, mask)
        return image


def _attach_metadata(image: Image.Image, metadata: dict[str, Any]) -> None:
    image.info[METADATA_KEY] = json.dumps(metadata)
    if dpi := metadata.get("dpi"):
        image.info["dpi"] = (dpi, dpi)


def _prepare_initial_image(request: PaintRequest) -> InitialImage | None:
    if not request.image:
        return None
    square = read_opaque_image(request.image).resize((request.model.resolution,) * 2, Image.Resampling.LANCZOS)
    mask = torch.from_numpy(np.array(request.mask))[None, None].float() if request.mask else None
    return InitialImage(to_tensor(square), max(request.strength, 1e-3), mask)
