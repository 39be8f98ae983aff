"""The options of style transfer, and the sizes that follow from them."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

import msgspec

from sfumato.config import Dpi, Seed, UnitFloat, parse_config, validate_options
from sfumato.diffusion.samplers import check_eta
from sfumato.errors import SfumatoError
from sfumato.media.reading import MAX_PIXELS, ImageLike
from sfumato.media.sizes import Size, scale_to_area, scale_to_longer_side
from sfumato.storage.style_model import SamplingConfig, StyleModel

if TYPE_CHECKING:
    from sfumato.storage.format1.style_model import Format1StyleModel

MULTI_STEP_COUNT = 4  # the steps of a one-step model when an option needs its multi-step denoiser
MIN_ONE_STEP_CONTENT_SCALE = 0.25
MAX_UNTILED_RESOLUTION = 1024  # for networks with global attention


class Options(TypedDict, total=False):
    """The keyword arguments of a call, as in docs/stylize.md. One that is omitted or None takes its default."""

    seed: int | None
    size: int | None
    dpi: float | None
    brush: float | None
    strength: float | None
    quality: str | None
    keep_color: bool | None
    steps: int | None
    sampler: str | None
    eta: float | None
    content_scale: float | None
    style_scale: float | None
    detail: float | None
    detail_mask: ImageLike | None


class Request(SamplingConfig, frozen=True):
    """`Options` after validation, with defaults filled in. The detail mask is kept apart."""

    seed: Seed = 0
    size: Annotated[int, msgspec.Meta(ge=1, le=65000)] | None = None
    dpi: Dpi | None = None  # None keeps the photo's
    brush: Annotated[float, msgspec.Meta(ge=0, le=8)] = 1.0  # relative stroke size; 0 is the finest
    strength: UnitFloat = 1.0
    quality: Literal["fast", "best"] = "fast"
    keep_color: bool = False

    def get_output_size(self, photo_size: Size) -> Size:
        size = scale_to_longer_side(photo_size, self.size) if self.size else photo_size
        if math.prod(size) > MAX_PIXELS:
            raise SfumatoError(f"size {self.size} is past the limit of {MAX_PIXELS // 10**6} megapixels")
        return size

    def get_canvas_size(self, output_size: Size, model: "StyleModel | Format1StyleModel") -> Size:
        """Return the size at which the denoiser paints. Strokes have a fixed size in the canvas's pixels."""
        (minimum, maximum), output_resolution = model.config.resolution_range, math.sqrt(math.prod(output_size))
        default, finest = min(max(output_resolution, minimum), maximum), max(output_resolution, maximum)
        resolution = max(32, min(finest, default / self.brush if self.brush else finest))
        if resolution > max(default, MAX_UNTILED_RESOLUTION) and (self.quality == "best" or not model.is_local):
            subject = "quality best" if model.is_local else "this model"
            min_brush = math.ceil(100 * default / MAX_UNTILED_RESOLUTION) / 100
            raise SfumatoError(f"{subject} cannot paint in tiles: at this size, brush must be at least {min_brush}")
        if resolution == output_resolution and min(output_size) >= 4 * model.size_multiple:
            return output_size  # padding is cheap here, and resampling twice would blur
        return scale_to_area(output_size, (resolution, resolution), model.size_multiple)


def resolve_options(model: "StyleModel | Format1StyleModel", options: Options) -> Request:
    """Validate `options` against `model`, and fill in its defaults."""
    defaults = model.config.defaults
    given = validate_options({name: value for name, value in options.items() if name != "detail_mask"}, Request)
    needs_sampler = any(name in given and given[name] != getattr(defaults, name) for name in ("sampler", "eta"))
    needs_null_content = given.get("content_scale", 1) < MIN_ONE_STEP_CONTENT_SCALE
    if model.has_one_step and defaults.steps == 1 and (needs_sampler or needs_null_content):
        given.setdefault("steps", MULTI_STEP_COUNT)
    request = parse_config(
        {name: getattr(defaults, name) for name in SamplingConfig.__struct_fields__} | given, Request, "options"
    )
    if defaults.detail is None and (request.detail is not None or options.get("detail_mask") is not None):
        raise SfumatoError("this model has no detail control")
    check_eta(given.get("eta"), request.sampler)
    return request
