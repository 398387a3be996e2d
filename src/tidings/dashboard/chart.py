"""Aggregates an endpoint's attempts into time buckets of equal width."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

from tidings.control.history.attempt_samples import AttemptSample
from tidings.core.clock import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

MAX_BARS = 48
# The candidate bucket widths, in ascending order. If all are too narrow, the width is a whole number of days.
_STEPS_MS = (
    *(count * unit for unit in (SECOND_MS, MINUTE_MS) for count in (1, 2, 5, 15, 30)),
    *(count * HOUR_MS for count in (1, 2, 6, 12)),
)


@dataclass(frozen=True)
class AttemptStats:
    successes: int
    failures: int
    median_ms: int
    p95_ms: int

    @property
    def attempts(self) -> int:
        return self.successes + self.failures


@dataclass(frozen=True)
class Chart:
    start_ms: int
    step_ms: int
    bars: list[AttemptStats]
    total: AttemptStats


def _compute_stats(samples: Sequence[AttemptSample]) -> AttemptStats:
    successes = sum(sample.succeeded for sample in samples)
    durations = sorted(sample.duration_ms for sample in samples) or [0]
    p95 = durations[(len(durations) * 95 - 1) // 100]
    return AttemptStats(successes, len(samples) - successes, median_low(durations), p95)


def build_chart(samples: Sequence[AttemptSample]) -> Chart | None:
    """Return a chart that spans the earliest to the latest sample, or None if `samples` is empty.

    `samples` holds only recent attempts, so empty bars before the earliest sample would wrongly suggest that
    nothing was sent in that period.
    """
    if not samples:
        return None
    first_at, last_at = min(sample.at for sample in samples), max(sample.at for sample in samples)
    min_step_ms = (last_at - first_at) // (MAX_BARS - 1) + 1
    step_ms = next((step for step in _STEPS_MS if step >= min_step_ms), (min_step_ms // DAY_MS + 1) * DAY_MS)
    start_ms = first_at // step_ms * step_ms
    buckets: list[list[AttemptSample]] = [[] for _ in range(start_ms, last_at + 1, step_ms)]
    for sample in samples:
        buckets[(sample.at - start_ms) // step_ms].append(sample)
    return Chart(start_ms, step_ms, [_compute_stats(bucket) for bucket in buckets], _compute_stats(samples))
