"""Progress reporting for long-running operations."""

from collections.abc import Callable

# Called with the name of the step and its completed fraction, from 0 to 1.
ProgressCallback = Callable[[str, float], None]


def ignore_progress(step: str, fraction: float) -> None:
    pass


def get_fraction(start: int, current: int, end: int) -> float:
    """Return the position of `current` between `start` and `end`, clamped to the range 0 to 1."""
    return min(max((current - start) / max(end - start, 1), 0), 1)
