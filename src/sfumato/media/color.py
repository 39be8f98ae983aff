"""Conversion to sRGB from ICC profiles, CICP code points (ITU-T H.273), and PNG's gamma and chromaticities."""

import functools
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFilter

PQ, HLG = 16, 18  # CICP transfer characteristics
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
TONE_MAP_KNEE = 0.75  # HDR luminance above this fraction of reference white is compressed

# The x and y of white, red, green and blue, by CICP colour primaries. The other code points are close to sRGB.
SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
WIDE_GAMUTS = {
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
POWER_LAW_EXPONENTS = {5: 2.8, 8: 1.0, 17: 2.6}  # by CICP transfer characteristics; viewers show the rest as sRGB
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


class ColorSpace(NamedTuple):
    to_linear: Callable[[np.ndarray], np.ndarray]  # [..., 3] in [0, 1] to linear light, where 1 is white
    chromaticities: Sequence[float]
    is_hdr: bool = False


@functools.cache
def get_srgb_profile() -> bytes:
    """Return an sRGB ICC profile with a fixed creation date, so that equal images give equal files."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile[:24] + np.array([2000, 1, 1, 0, 0, 0], ">u2").tobytes() + profile[36:]


def apply_icc_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return a new sRGB image from one without alpha. A damaged or mismatched profile is ignored, as viewers do."""
    if profile and profile != get_srgb_profile():
        with suppress(OSError, TypeError, ImageCms.PyCMSError):
            source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert("RGB")


def get_tagged_color_space(info: dict[Any, Any]) -> ColorSpace | None:
    """Return the colour space that an image's `info` states, or None if it is sRGB or an ICC profile applies."""
    if nclx := info.get("nclx_profile"):
        transfer, chromaticities = nclx["transfer_characteristics"], WIDE_GAMUTS.get(nclx["color_primaries"])
        if transfer in (PQ, HLG):
            return ColorSpace(
                _decode_pq if transfer == PQ else _decode_hlg, chromaticities or SRGB_CHROMATICITIES, True
            )
        exponent = POWER_LAW_EXPONENTS.get(transfer)
    elif "srgb" in info:
        return None
    else:
        gamma, chromaticities = info.get("gamma", 0), info.get("chromaticity", ())
        exponent = 1 / gamma if 0.1 < gamma < 10 and abs(gamma - 1 / 2.2) > 0.01 else None
        is_valid = len(chromaticities) == 8 and min(chromaticities) > 0 and len(set(chromaticities)) > 4
        if not is_valid or np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=0.005):
            chromaticities = None
    if info.get("icc_profile") or not (exponent or chromaticities):
        return None
    return ColorSpace((lambda x: x**exponent) if exponent else _decode_srgb, chromaticities or SRGB_CHROMATICITIES)


def convert_to_srgb(samples: np.ndarray, space: ColorSpace) -> Image.Image:
    """Return an RGB image from [height, width, 3] uint8 or uint16 `samples` in `space`."""
    matrix = compute_srgb_matrix(space.chromaticities)
    result = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), 64):  # in strips, which bounds the memory
        linear = space.to_linear(samples[top : top + 64] / np.float32(np.iinfo(samples.dtype).max))
        linear = (linear @ matrix.T.astype(np.float32)).clip(0)
        if space.is_hdr:  # Reinhard's curve above the knee, on the largest channel so that the hue stays
            peak = linear.max(-1, keepdims=True).clip(TONE_MAP_KNEE)
            excess = (peak - TONE_MAP_KNEE) / (1 - TONE_MAP_KNEE)
            linear *= (1 - (1 - TONE_MAP_KNEE) / (1 + excess)) / peak
        encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
        result[top : top + 64] = (255 * encoded).round().clip(0, 255)
    return Image.fromarray(result)


@functools.cache
def build_hdr_lookup_table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """Return `convert_to_srgb` as a fast filter for frames with these CICP code points, or None if they are SDR."""
    space = get_tagged_color_space(
        {"nclx_profile": {"color_primaries": primaries, "transfer_characteristics": transfer}}
    )
    if space is None or not space.is_hdr:
        return None
    size = 65  # Pillow's maximum
    grid = (np.indices((size,) * 3)[::-1].reshape(3, size, -1).transpose(1, 2, 0) * 65535 / (size - 1)).astype(
        np.uint16
    )
    return ImageFilter.Color3DLUT(size, np.asarray(convert_to_srgb(grid, space), np.float32).ravel() / 255)


def compute_srgb_matrix(chromaticities: Sequence[float]) -> np.ndarray:
    """Return the 3 x 3 matrix from linear RGB with `chromaticities` to linear sRGB."""
    return np.linalg.solve(_compute_cone_matrix(SRGB_CHROMATICITIES), _compute_cone_matrix(chromaticities))


def _compute_cone_matrix(chromaticities: Sequence[float]) -> np.ndarray:
    """Return the matrix from linear RGB to Bradford cone responses relative to white."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    white, primaries = np.split(_BRADFORD @ np.stack([x, y, 1 - x - y]), [1], axis=1)
    scales = np.linalg.solve(primaries, white).T
    return np.array(primaries * scales / white, np.float64)


def _decode_srgb(signal: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4))


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """The EOTF of ITU-R BT.2100, table 4."""
    power = signal ** (1 / 78.84375)
    nits = 10000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    return np.asarray(nits / REFERENCE_WHITE_NITS)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """The EOTF of ITU-R BT.2100, table 5, for a display of 1000 nits."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    luminance = scene @ np.array([[0.2627], [0.678], [0.0593]], np.float32)
    return np.asarray(1000 * luminance**0.2 * scene / REFERENCE_WHITE_NITS)
