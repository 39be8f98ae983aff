"""Dense correspondence between video frames, which are [height, width, 3] uint8."""

import functools
from typing import Any, NamedTuple

import cv2
import numpy as np

FLOW_SIDE_RANGE = (256, 384)  # flow is estimated at half size, but at an area between these squared
MIN_CAMERA_MOTION = 0.2  # pixels; less is treated as a static camera
MATCH_ERROR, MISMATCH_ERROR = 5.0, 12.0  # the photometric errors, in levels of 255, of confidence 1 and 0


class Correspondence(NamedTuple):
    coordinates: np.ndarray  # [height, width, 2]: each pixel's x and y in the reference frame
    confidence: np.ndarray  # [height, width] in [0, 1]: whether the reference shows the same content there
    motion: np.ndarray  # [height, width]: the flow's magnitude, clipped to 1

    def compute_median_shift(self) -> np.ndarray:
        """Return the median displacement (y, x) since the reference frame, in pixels."""
        displacement = _get_pixel_grid(*self.confidence.shape[::-1]) - self.coordinates
        return np.asarray(np.median(displacement[::16, ::16, ::-1], (0, 1)))

    def warp_image(self, image: np.ndarray, interpolation: int = cv2.INTER_CUBIC) -> np.ndarray:
        """Return `image`, which is aligned with the reference frame, aligned with this frame."""
        return _remap_image(image, self.coordinates, interpolation)


def estimate_correspondence(frame: np.ndarray, reference: np.ndarray) -> Correspondence:
    """Use the camera motion, and optical flow only where it lowers the error: in flat regions, flow follows noise."""
    height, width = frame.shape[:2]
    side = (height * width) ** 0.5
    scale = min(1.0, float(np.clip(side / 2, *FLOW_SIDE_RANGE)) / side)
    size = max(32, round(width * scale)), max(32, round(height * scale))
    frame, reference = (cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in (frame, reference))
    grid, greys = _get_pixel_grid(*size), [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in (frame, reference)]
    flow = compute_optical_flow(greys[0], greys[1], cv2.DISOPTICAL_FLOW_PRESET_FAST)
    camera_flow = _fit_camera_flow(flow, greys[0])
    flow_error, camera_error = (
        _compute_photometric_error(frame, _remap_image(reference, grid + each)) for each in (flow, camera_flow)
    )
    gain = cv2.blur(camera_error - 1.3 * flow_error, (15, 15))
    flow_weight = cv2.blur(cv2.dilate(np.clip(gain - 0.5, 0, 1), np.ones((9, 9))), (5, 5))
    flow = camera_flow + cv2.merge([flow_weight] * 2) * (flow - camera_flow)
    error = cv2.dilate(camera_error + flow_weight * (flow_error - camera_error), np.ones((5, 5)))
    is_inside = cv2.erode(cv2.inRange(grid + flow, (-0.5, -0.5), (size[0] - 0.5, size[1] - 0.5)), np.ones((5, 5))) > 0
    confidence = cv2.blur(np.clip((MISMATCH_ERROR - error) / (MISMATCH_ERROR - MATCH_ERROR), 0, 1) * is_inside, (5, 5))
    motion = cv2.magnitude(*cv2.split(flow)).clip(0, 1)
    flow = cv2.transform(flow, np.diag([width / size[0], height / size[1]]))
    flow, confidence, motion = (cv2.resize(each, (width, height)) for each in (flow, confidence, motion))
    return Correspondence(_get_pixel_grid(width, height) + flow, confidence, motion)


def compute_optical_flow(grey: np.ndarray, reference: np.ndarray, preset: int) -> np.ndarray:
    """Return the DIS flow (Kroeger et al. 2016) [height, width, 2], estimated down to half resolution."""
    estimator: Any = cv2.DISOpticalFlow.create(preset)  # OpenCV's stubs forbid the None that requests a new array
    estimator.setFinestScale(1)
    return np.asarray(estimator.calc(grey, reference, None))


def _fit_camera_flow(flow: np.ndarray, grey: np.ndarray) -> np.ndarray:
    """Return the affine flow that RANSAC fits to the textured half of the frame."""
    grid = _get_pixel_grid(*grey.shape[::-1])
    texture = cv2.cornerMinEigenVal(grey, 7)[4::8, 4::8]
    points, vectors = (each[4::8, 4::8][texture >= np.median(texture)] for each in (grid, flow))
    matrix, _ = cv2.estimateAffine2D(points, points + vectors, ransacReprojThreshold=0.5)
    camera_flow = np.zeros_like(flow) if matrix is None else cv2.transform(grid, matrix) - grid
    return camera_flow if np.abs(camera_flow).max() > MIN_CAMERA_MOTION else np.zeros_like(flow)


def _compute_photometric_error(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the local mean absolute difference, after a blur that suppresses sensor noise and resampling."""
    difference = cv2.absdiff(cv2.blur(first, (3, 3)), cv2.blur(second, (3, 3))).astype(np.float32)
    return cv2.blur(cv2.transform(difference, np.full((1, 3), 1 / 3)), (5, 5))


def _remap_image(image: np.ndarray, coordinates: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    return cv2.remap(image, coordinates, None, interpolation, borderMode=cv2.BORDER_REPLICATE)


@functools.lru_cache(4)
def _get_pixel_grid(width: int, height: int) -> np.ndarray:
    return np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))
