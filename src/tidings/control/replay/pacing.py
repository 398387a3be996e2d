"""Adjusts the rate of replays according to the latency of live traffic. No I/O.

A live delivery is late if its latency exceeds a threshold: LATE_FACTOR times the baseline p99. The replay
rate increases while under 1% of live deliveries are late, and decreases while over 1% are late. It therefore
converges on the rate at which the live p99 equals the threshold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from math import inf
from statistics import median_low

# Replays should at most double the end-to-end p99 latency. LATE_FACTOR is below 2 because the measured
# latency omits the publish request and the webhook request.
LATE_FACTOR = 1.75
TARGET_LATE_FRACTION = 0.01
BASELINE_CHUNK_COUNT = 5
MIN_BASELINE_CHUNK_SIZE = 400
MIN_BASELINE_SAMPLE_COUNT = 100
DEFAULT_BASELINE_P99_MS = 25  # applies if there are fewer than MIN_BASELINE_SAMPLE_COUNT samples
MIN_BASELINE_P99_MS = 5  # a smaller p99 is dominated by rounding to milliseconds and by clock skew

# The initial and minimum rate, in deliveries per second. With a minimum, a job finishes even if live traffic
# is late for another reason.
MIN_RATE = 250
# The upper and lower bounds on the multiplier that one adjustment applies to the rate.
MAX_GROWTH = 1.1
MIN_REDUCTION_FACTOR = 0.5
MIN_DEFERRED_FACTOR = 1 / 16  # suspends growth for about 30 adjustments

# Each step has a fixed overhead, equivalent to about 100 deliveries, so steps are large. STEP_SECONDS is the
# interval between full steps at MIN_RATE.
STEP_SECONDS = 1.0
MAX_STEP_DELIVERIES = 250
# A job with its own rate needs several steps a second. After each of its steps, this many steps of all jobs
# are shorter by the same factor, so that the job does not wait for a whole STEP_SECONDS.
SHORT_STEP_COUNT = 5


def _get_p99(latencies_ms: Sequence[int]) -> int:
    return sorted(latencies_ms)[int(len(latencies_ms) * (1 - TARGET_LATE_FRACTION))]


def compute_late_threshold_ms(baseline_latencies_ms: Sequence[int]) -> float:
    """Return the latency above which a live delivery is late. `baseline_latencies_ms` must be in time order.

    The samples are split into consecutive chunks. The baseline p99 is the median of the per-chunk p99 values,
    so a stall in one chunk does not raise it.
    """
    chunk_size = max(len(baseline_latencies_ms) // BASELINE_CHUNK_COUNT, MIN_BASELINE_CHUNK_SIZE)
    chunks = batched(baseline_latencies_ms, chunk_size, strict=False)
    p99s_ms = [_get_p99(chunk) for chunk in chunks if len(chunk) >= MIN_BASELINE_SAMPLE_COUNT]
    return LATE_FACTOR * (
        max(median_low(p99s_ms), MIN_BASELINE_P99_MS) if p99s_ms else DEFAULT_BASELINE_P99_MS
    )


@dataclass
class ReplayPacer:
    """One rate limit, which all the jobs of a housekeeper share."""

    late_threshold_ms: float
    rate: float = inf  # inf while there is no live traffic
    _queued_count: int = 0  # since the last adjustment
    # When MIN_REDUCTION_FACTOR limits a rate reduction, the unapplied factor is stored here and offsets later
    # increases. Otherwise bursts of late deliveries would be undercounted, and the late fraction would stay
    # above the target.
    _deferred_factor: float = 1
    _remaining_short_steps: int = 0

    @property
    def max_step_deliveries(self) -> int:
        step_seconds = STEP_SECONDS / SHORT_STEP_COUNT if self._remaining_short_steps else STEP_SECONDS
        return int(min(self.rate * step_seconds, MAX_STEP_DELIVERIES))

    def adjust_rate(self, latencies_ms: Sequence[int] | None, elapsed_seconds: float) -> None:
        """Update `rate` from `latencies_ms`, the live latencies that were measured since the last call.

        `latencies_ms` is None if there is no live traffic.
        """
        used_rate, self._queued_count = self._queued_count / elapsed_seconds, 0
        if latencies_ms is None:
            self.rate = inf
        elif self.rate == inf:
            self.rate = MIN_RATE
        else:
            late_count = sum(latency_ms > self.late_threshold_ms for latency_ms in latencies_ms)
            late_fraction = late_count / (len(latencies_ms) or 1)
            factor = self._limit_factor(MAX_GROWTH ** (1 - late_fraction / TARGET_LATE_FRACTION))
            # Cap `rate` relative to `used_rate`. Otherwise `rate` could grow far above the actual throughput,
            # and a later reduction would have no effect.
            self.rate = max(min(self.rate * factor, used_rate / MIN_REDUCTION_FACTOR), MIN_RATE)

    def _limit_factor(self, factor: float) -> float:
        """Return the part of `factor` that applies now, and update `_deferred_factor` with the remainder."""
        total_factor = factor * self._deferred_factor
        applied_factor = max(total_factor, 1) if factor > 1 else max(factor, MIN_REDUCTION_FACTOR)
        self._deferred_factor = max(total_factor / applied_factor, MIN_DEFERRED_FACTOR)
        return applied_factor

    def record_step(self, queued_count: int, duration_seconds: float, has_own_rate: bool = False) -> float:
        """Return the delay in seconds before the next step of any job.

        `has_own_rate` is True if the step's job was started with a `rate`.
        """
        self._queued_count += queued_count
        unused_share = 1 - queued_count / self.max_step_deliveries
        self._remaining_short_steps = (
            SHORT_STEP_COUNT if has_own_rate else max(self._remaining_short_steps - 1, 0)
        )
        if self.rate == inf:
            return 0
        # A step that queues few deliveries still loads the database with its scan. To limit that load,
        # pause for up to `duration_seconds`. The fewer deliveries the step queued, the longer the pause.
        idle_seconds = min(duration_seconds, STEP_SECONDS) * unused_share
        return max(queued_count / self.rate - duration_seconds, idle_seconds)
