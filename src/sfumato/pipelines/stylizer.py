"""`Stylizer`, the public interface to style transfer."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch
from PIL import Image

from sfumato.batch.file_jobs import plan_file_jobs
from sfumato.batch.runner import Outcome
from sfumato.device import Runtime
from sfumato.encoders.autoencoders import Autoencoder, load_full_autoencoder
from sfumato.errors import SfumatoError
from sfumato.hub import restrict_to_cache
from sfumato.media.files import get_source_name
from sfumato.media.reading import ImageLike, read_image, read_mask
from sfumato.media.writing import check_output_type, convert_output
from sfumato.models.style_denoiser import StyleDenoiser
from sfumato.pipelines.file_batch import stylize_files
from sfumato.pipelines.masks import Layer, Styles, as_layers
from sfumato.pipelines.options import Options, Request, resolve_options
from sfumato.pipelines.style_encoding import encode_style_tokens, encode_vgg_vector
from sfumato.pipelines.style_transfer import OpenLayer, StyleTransfer
from sfumato.progress import ProgressCallback, ignore_progress, scale_progress
from sfumato.rng import draw_seed
from sfumato.storage.catalog import DEFAULT_MODEL
from sfumato.storage.model_directory import ModelSource, resolve_model
from sfumato.storage.style_file import Style, StyleLike, open_style
from sfumato.storage.style_model import StyleModel, load_style_model

if TYPE_CHECKING:
    from sfumato.pipelines.text_to_image import Painter
    from sfumato.storage.format1.style_model import Format1StyleModel


class Stylizer:
    """Paints photos in the style of paintings. Bad input raises `SfumatoError`."""

    def __init__(self, model: "StyleModel | Format1StyleModel", runtime: Runtime, name: str = "") -> None:
        self.model, self.runtime, self.name = model, runtime, name
        self._moved_networks: set[torch.nn.Module] = set()
        self._local_files_only = False

    @classmethod
    def from_pretrained(
        cls,
        model: ModelSource = DEFAULT_MODEL,
        device: str | torch.device | None = None,
        *,
        revision: str | None = None,
        local_files_only: bool = False,
    ) -> "Stylizer":
        """Load a bundled model by name, a model directory or a hub id.

        Args:
            device: defaults to the fastest.
            revision: the branch, tag or commit of a hub id.
            local_files_only: never download anything, now or in a later call.
        """
        runtime, source = Runtime.from_device(device), resolve_model(model, revision, local_files_only)
        with restrict_to_cache(local_files_only):
            stylizer = cls(load_style_model(source), runtime, get_source_name(model))
        stylizer._local_files_only = local_files_only
        return stylizer

    def to(self, device: str | torch.device) -> "Stylizer":
        """Run on `device` from now on, and return self."""
        self.runtime, self._moved_networks = Runtime.from_device(device), set()
        vars(self).pop("painter", None)
        return self

    def __call__(
        self,
        photo: ImageLike,
        style: Styles,
        *,
        output_type: str = "pil",
        generator: torch.Generator | None = None,
        callback: ProgressCallback | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return `photo` painted in `style`.

        Args:
            photo: a path, a PIL image, an array [H, W, C], a tensor [C, H, W], bytes or a file object.
            style: an image, a saved style, a built-in name, "self", a `Style`, a `Layer`, or a list of those.
            output_type: "pil", "np", "pt" or "bytes".
            generator: the seed is drawn from it.
            callback: receives each fraction of the work as it is completed; the fractions sum to 1.
            options: see `Options`.
        """
        return self.batch([photo], style, output_type=output_type, generator=generator, callback=callback, **options)[0]

    def batch(
        self,
        photos: Sequence[ImageLike],
        style: Styles,
        *,
        output_type: str = "pil",
        generator: torch.Generator | None = None,
        callback: ProgressCallback | None = None,
        **options: Unpack[Options],
    ) -> list[Any]:
        """Paint several photos with the arguments of a call. Each comes out as it would alone."""
        if isinstance(photos, str | os.PathLike | bytes | Image.Image) or getattr(photos, "ndim", 4) != 4:
            raise SfumatoError("batch takes a list of photos: for one photo, call the stylizer itself")
        check_output_type(output_type)
        transfer = self.prepare(style, **(options | Options(seed=draw_seed(generator, options.get("seed")))))
        images = list(map(read_image, photos))
        progress = scale_progress(callback or ignore_progress, 1 / max(1, len(images)))
        return [convert_output(transfer(image, progress=progress), output_type) for image in images]

    def files(
        self,
        contents: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        style: Styles,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        **options: Unpack[Options],
    ) -> list[Outcome]:
        """Paint photos, directories and videos into `out`, as the command does. A bad file is a failed outcome."""
        sources = [contents] if isinstance(contents, str | os.PathLike) else contents
        jobs = plan_file_jobs(
            list(map(Path, sources)),
            None if out is None else os.fspath(out),
            [layer.label for layer in as_layers(style)],
        )
        return list(stylize_files(self.prepare(style, **options), jobs, overwrite))

    def preview(self, style: Styles, **options: Unpack[Options]) -> Image.Image:
        """Return a square sample from the style alone: null content, no guidance, by default 512 px in 10 steps."""
        defaults = Options(content_scale=0, style_scale=1, size=512, steps=10)
        return self.prepare(style, **(defaults | options))(Image.new("RGB", (1, 1), "grey"))

    def encode_style(self, source: StyleLike) -> Style:
        """Read an image, a saved style or a built-in name once, for any number of calls."""
        style, model = open_style(source), self.model
        self._move_networks(model.config.defaults.steps)
        if isinstance(model, StyleModel) and not model.uses_vgg:
            denoiser = model.one_step.denoiser if model.one_step else model.denoiser
            assert isinstance(denoiser, StyleDenoiser)
            encode_style_tokens(style, denoiser, model, self.runtime)
        else:
            with restrict_to_cache(self._local_files_only):
                encode_vgg_vector(style, model.config.style_resolution, model.config.vgg_stages, self.runtime)
        return style

    def encode_layers(self, style: Styles) -> list[Layer]:
        """Return the same layers, with every painting read once."""
        return [x if x.is_self else replace(x, style=self.encode_style(x.style)) for x in as_layers(style)]

    def imagine_style(self, prompt: str, seed: int = 0) -> Style:
        """Generate a painting from `prompt` with the bundled text model, and return it as a style."""
        from sfumato.pipelines.prompts import slugify

        style = Style.from_image(self.painter(prompt, seed=seed), slugify(prompt))
        style.prompt = {"prompt": prompt, "seed": int(seed)}
        return self.encode_style(style)

    def check(self, **options: Unpack[Options]) -> Request:
        """Return the settings that `options` stand for, or raise an error if the model cannot follow them."""
        return resolve_options(self.model, options)

    def prepare(self, style: Styles, **options: Unpack[Options]) -> StyleTransfer:
        """Validate the options and read the styles and masks, for use on any number of images."""
        request, layers = self.check(**options), as_layers(style)
        if not any(layer.weight for layer in layers):
            raise SfumatoError("give at least one style with a weight above 0")
        if len(layers) == 1 and layers[0].weight != 1:
            raise SfumatoError(
                f"the weight {layers[0].weight:g} of a lone style has no effect: use --strength (0 to 1) to weaken it"
            )
        self._move_networks(request.steps)
        if self._local_files_only and any(layer.is_self or layer.crop for layer in layers):
            self.encode_style(Image.new("RGB", (64, 64)))  # these are encoded later: require the encoder now
        open_layers = [
            OpenLayer(
                None if layer.is_self else self.encode_style(layer.style),
                float(layer.weight),
                *_open_mask(layer.mask),
                layer.crop,
            )
            for layer in layers
            if layer.weight
        ]
        uses_full_decoder = request.quality == "best" and not (self.model.has_one_step and request.steps == 1)
        decoder = self.runtime.move_module(self._full_autoencoder) if uses_full_decoder else self.model.autoencoder
        detail_mask = _open_mask(options.get("detail_mask"))
        return StyleTransfer(self.model, self.name, decoder, self.runtime, request, open_layers, *detail_mask)

    def _move_networks(self, steps: int) -> None:
        for network in self.model.get_networks(steps):
            if network not in self._moved_networks:
                self._moved_networks.add(self.runtime.move_module(network))

    @functools.cached_property
    def painter(self) -> "Painter":
        """The bundled text model, on the same device."""
        from sfumato.pipelines.text_to_image import Painter

        return Painter.from_pretrained(device=self.runtime.device, local_files_only=self._local_files_only)

    @functools.cached_property
    def _full_autoencoder(self) -> Autoencoder:
        with restrict_to_cache(self._local_files_only):
            return load_full_autoencoder(self.model.autoencoder)


def _open_mask(source: ImageLike | None) -> tuple[Image.Image | None, str | None]:
    return (None, None) if source is None else (read_mask(source), get_source_name(source))
