"""Detects that the process was suspended, so that the resulting timeouts do not count as attempts."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

SUSPENSION_THRESHOLD_SECONDS = 2.0
TICK_INTERVAL_SECONDS = 0.2


class SuspensionDetector:
    def __init__(self) -> None:
        self._checked_at, self._resumed_at = monotonic(), -inf

    def detect_last_suspension(self, now: float) -> float:
        """Return the monotonic time at which the last suspension ended, or -inf if there was none.

        An interval of more than SUSPENSION_THRESHOLD_SECONDS between calls counts as a suspension.
        """
        if now - self._checked_at > SUSPENSION_THRESHOLD_SECONDS:
            self._resumed_at = now
        self._checked_at = now
        return self._resumed_at

    def run_while(self, is_needed: Callable[[], bool]) -> None:
        """Call `detect_last_suspension` every TICK_INTERVAL_SECONDS until `is_needed` returns False."""
        self.detect_last_suspension(monotonic())
        if is_needed():
            asyncio.get_running_loop().call_later(TICK_INTERVAL_SECONDS, self.run_while, is_needed)
