"""Flicker: the change between painted frames that the motion of the scene does not explain."""

import itertools
from collections.abc import Iterable

import cv2
import numpy as np

from sfumato.ops.optical_flow import compute_optical_flow


def compute_warping_error(sources: Iterable[np.ndarray], paintings: Iterable[np.ndarray]) -> float:
    """Return the mean absolute difference, in levels of 255, between each painting and the warped previous one.

    Frames are [height, width, 3] uint8. The flow is DIS on `sources`. Pixels that fail its forward-backward check are
    occluded, and excluded.
    """
    errors, preset = [], cv2.DISOPTICAL_FLOW_PRESET_MEDIUM
    greys = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in sources)
    for (previous_grey, previous), (grey, painting) in itertools.pairwise(zip(greys, paintings, strict=True)):
        backward = compute_optical_flow(grey, previous_grey, preset)
        forward = compute_optical_flow(previous_grey, grey, preset)
        coordinates = backward + np.indices(grey.shape, np.float32)[::-1].transpose(1, 2, 0)
        round_trip = backward + cv2.remap(forward, coordinates, None, cv2.INTER_LINEAR, borderValue=(1e3, 1e3))
        is_visible = np.linalg.norm(round_trip, axis=2) < 1
        if is_visible.any():
            warped = cv2.remap(previous, coordinates, None, cv2.INTER_CUBIC)
            errors.append(cv2.absdiff(painting, warped)[is_visible].mean())
    return float(np.mean(errors))
