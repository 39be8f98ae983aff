"""Temporally coherent stylization: key frames are painted, and their pixels are propagated along the optical flow.

Frames and paintings are [height, width, 3] uint8.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np

from sfumato.ops.optical_flow import Correspondence, estimate_correspondence

KEY_FRAME_INTERVAL = 6
MAX_AGE_RANGE = (10, 24)  # key frames in motion, after which resampling has blurred a region and it is repainted
STRETCH_AGE = 150.0  # the age that a region gains by doubling in size
MAX_UNMATCHED_FRACTION = 0.25  # a frame with more pixels than this in neither key frame becomes a key frame
SCENE_CUT_CONFIDENCE = 0.25  # a lower mean confidence starts a new shot
BORDER_WIDTH = 48  # pixels that are painted without their full context
TONE_UPDATE_RATE = 0.3  # per key frame
TEMPORAL_BLEND_WEIGHT = 0.5  # of the warped previous output in each output
WORKER_COUNT = 4


class KeyFrame(NamedTuple):
    painting: np.ndarray
    source: np.ndarray  # each pixel of the input when it was painted, so that slow changes accumulate
    age: np.ndarray  # [height, width]
    border_proximity: np.ndarray  # [height, width]: of each pixel when it was painted
    noise_offset: np.ndarray  # the accumulated camera motion (y, x) in pixels


class KeyFramePropagator:
    """Paints a stream of frames of one size.

    Args:
        paint: takes a frame and a noise offset, and returns the painting. It is called on the iterating thread only.
        weight_maps: [styles, height, width]. Masks stay fixed, so paint is not propagated across their edges.
        seed: varies the maximum age over the frame, so that regions are not all repainted at once.
    """

    def __init__(self, paint: Callable[[np.ndarray, np.ndarray], np.ndarray], weight_maps: np.ndarray, seed: int):
        self.paint, self.weight_maps = paint, weight_maps
        height, width = weight_maps.shape[1:]
        max_age = np.random.default_rng(seed).uniform(*MAX_AGE_RANGE, (12, 12)).astype(np.float32)
        self.max_age = cv2.resize(max_age, (width, height))
        distances = (np.minimum(np.arange(side), np.arange(side)[::-1]) for side in (height, width))
        self.border_proximity = np.clip(1 - np.minimum.outer(*distances) / BORDER_WIDTH, 0, 1).astype(np.float32)

    def paint_frames(self, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield a painting for each frame, blended with the previous one to soften the repainting of a region."""
        with ThreadPoolExecutor(WORKER_COUNT) as executor:
            frames = iter(frames)
            key = self._start_shot(previous_frame := next(frames))
            yield (output := key.painting)
            while segment := list(itertools.islice(frames, KEY_FRAME_INTERVAL)):
                # Correspondences that do not depend on the next key frame are estimated while it is painted.
                to_key = [executor.submit(self._match_frames, frame, key.source) for frame in segment[::-1]][::-1]
                to_previous = executor.map(self._match_frames, segment, [previous_frame, *segment])
                previous_key, key = key, self._update_key_frame(key, segment[-1], to_key[-1].result())
                paintings = self._interpolate_segment(segment[:-1], previous_key, key, to_key, executor)
                for painting, match in zip(itertools.chain(paintings, [key.painting]), to_previous, strict=True):
                    weight = TEMPORAL_BLEND_WEIGHT * match.confidence
                    yield (output := _blend_images(painting, match.warp_image(output), weight))
                previous_frame = segment[-1]

    def _interpolate_segment(
        self,
        frames: list[np.ndarray],
        start: KeyFrame,
        end: KeyFrame,
        to_start: list[Future[Correspondence]],
        executor: Executor,
    ) -> Iterator[np.ndarray]:
        """Yield the paintings between two key frames. A frame that neither explains replaces `start`."""
        to_end, first_start = executor.map(self._match_frames, frames, itertools.repeat(end.source)), start
        for index, (frame, end_match) in enumerate(zip(frames, to_end, strict=True)):
            match = to_start[index].result() if start is first_start else self._match_frames(frame, start.source)
            painting = _interpolate_frame(frame, start, match, end, end_match, (index + 1) / (len(frames) + 1))
            if painting is None:
                start = self._update_key_frame(start, frame, match)
            yield start.painting if painting is None else painting

    def _match_frames(self, frame: np.ndarray, reference: np.ndarray) -> Correspondence:
        match = estimate_correspondence(frame, reference)
        for weight_map in self.weight_maps[1:]:
            match.confidence[...] *= np.clip(1.5 - 4 * np.abs(match.warp_image(weight_map) - weight_map), 0, 1)
        return match

    def _start_shot(self, frame: np.ndarray) -> KeyFrame:
        age, offset = np.zeros_like(self.max_age), np.zeros(2)
        return KeyFrame(self.paint(frame, offset), frame, age, self.border_proximity, offset)

    def _update_key_frame(self, key: KeyFrame, frame: np.ndarray, match: Correspondence) -> KeyFrame:
        """Warp `key` to `frame`, and repaint the regions that are unmatched, too old, or no longer at the border."""
        if match.confidence.mean() < SCENE_CUT_CONFIDENCE:
            return self._start_shot(frame)
        painting, source = match.warp_image(key.painting, cv2.INTER_LANCZOS4), match.warp_image(key.source)
        age = match.warp_image(key.age) + match.motion * (1 + STRETCH_AGE * _compute_strain(match.coordinates))
        proximity, offset = match.warp_image(key.border_proximity), key.noise_offset + match.compute_median_shift()
        is_stale = (age > self.max_age) | (proximity > self.border_proximity + 0.25)
        repaint_weight = np.maximum(1 - match.confidence, cv2.blur(is_stale.astype(np.float32), (15, 15)))
        if repaint_weight.max() < 0.1:
            return KeyFrame(painting, source, age, proximity, offset)
        repainted = self.paint(frame, offset)
        # Colours depend on the whole frame, so the warped painting follows the low frequencies of the new one.
        drift = cv2.resize(repainted.astype(np.float32) - painting, (6, 6), interpolation=cv2.INTER_AREA)
        drift = cv2.resize(drift, frame.shape[1::-1])
        painting = _add_weighted(painting, TONE_UPDATE_RATE * cv2.blur(match.motion, (31, 31)), drift)
        pairs = (painting, repainted), (source, frame), (proximity, self.border_proximity)
        painting, source, proximity = (_blend_images(old, new, repaint_weight) for old, new in pairs)
        return KeyFrame(painting, source, age * (1 - repaint_weight), proximity, offset)


def _interpolate_frame(
    frame: np.ndarray, start: KeyFrame, to_start: Correspondence, end: KeyFrame, to_end: Correspondence, time: float
) -> np.ndarray | None:
    """Return the painting at `time` in (0, 1) between two key frames, or None if too much is in neither."""
    uncertainty = 1 - np.maximum(to_start.confidence, to_end.confidence)
    if (uncertainty > 0.5).mean() > MAX_UNMATCHED_FRACTION:
        return None
    start_score, end_score = (1 - time) * (to_start.confidence + 1e-3), time * (to_end.confidence + 1e-3)
    end_weight = end_score / (start_score + end_score)
    painting = _blend_images(to_start.warp_image(start.painting), to_end.warp_image(end.painting), end_weight)
    if uncertainty.max() < 0.1:
        return painting
    # A fast object is in neither key frame. The source's residual is added, mapped to the painting's colours.
    source = _blend_images(to_start.warp_image(start.source), to_end.warp_image(end.source), end_weight)
    residual = frame - source.astype(np.float32)
    return _add_weighted(painting, uncertainty, cv2.transform(residual, _fit_color_matrix(frame, painting)))


def _add_weighted(image: np.ndarray, weight: np.ndarray, change: np.ndarray) -> np.ndarray:
    return cv2.add(image, cv2.merge([weight] * 3) * change, dtype=cv2.CV_8U)


def _blend_images(first: np.ndarray, second: np.ndarray, second_weight: np.ndarray) -> np.ndarray:
    return cv2.blendLinear(first, second, 1 - second_weight, second_weight)


def _fit_color_matrix(frame: np.ndarray, painting: np.ndarray) -> np.ndarray:
    """Return the 3 x 3 ridge regression from a colour change in `frame` to one in `painting`."""
    covariance = np.cov(np.dstack([frame[::8, ::8], painting[::8, ::8]]).reshape(-1, 6).T)
    return np.linalg.solve(covariance[:3, :3] + 25 * np.eye(3), covariance[:3, 3:]).T


def _compute_strain(coordinates: np.ndarray) -> np.ndarray:
    """Return the local deviation of a warp from rigid motion: 0 for a translation or a rotation."""
    x_scale, y_scale = (cv2.magnitude(*cv2.split(np.gradient(coordinates, axis=axis))) for axis in (1, 0))
    return cv2.blur(np.abs(x_scale - 1) + np.abs(y_scale - 1), (15, 15)) / 2
