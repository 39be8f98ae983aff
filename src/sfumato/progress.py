"""Progress callbacks. An exception from a callback cancels the operation."""

from collections.abc import Callable

ProgressCallback = Callable[[float], object]  # receives increments, which sum to 1 for each operation


def ignore_progress(fraction: float) -> None:
    pass


def scale_progress(progress: ProgressCallback, weight: float) -> ProgressCallback:
    """Return the callback for a step that is the fraction `weight` of the operation."""
    return lambda fraction: progress(weight * fraction)
