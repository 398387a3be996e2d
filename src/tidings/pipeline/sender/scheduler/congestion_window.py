"""Limits the number of requests that one endpoint has in flight.

While the window is full and deliveries are waiting, each fast response grows the window. Requests are
evaluated in rounds of about one window. Each round's failure share and latency are compared with the
receiver's baseline. If either exceeds the baseline plus a tolerance, the window shrinks in proportion.

If the next round does not improve, concurrency was not the cause. The reduction is then reverted, and the two
rounds set a new baseline. So a receiver with random failures or variable latency keeps its throughput. An
overloaded receiver gets only the concurrency that it can serve.
"""

from collections import deque
from dataclasses import dataclass, field
from math import inf, sqrt
from typing import NamedTuple

from tidings.pipeline.sender.scheduler.outcome import Outcome

INITIAL_WINDOW = 10  # also the minimum number of requests in a round
MAX_WINDOW = 1024
TRIAL_REQUEST_COUNT = 20  # the minimum number of requests in the round after a reduction
GROWTH_AFTER_CONGESTION = 1 / 8  # outside slow start, the window grows by this fraction per round trip
MIN_REDUCTION_FACTOR = 1 / 4
TOLERATED_FAILURE_SHARE = 1 / 8  # a round's failure share is allowed to exceed the baseline by this much
# Each uncongested round multiplies the baseline failure share by this factor, so that a reduction is
# eventually tried again.
BASELINE_FAILURE_DECAY = 0.99
# The latency limit is the baseline plus a tolerance. The tolerance is max(baseline, TOLERATED_DELAY_SECONDS),
# but at most TOLERATED_TIMEOUT_SHARE * (timeout - baseline).
TOLERATED_DELAY_SECONDS = 0.25
TOLERATED_TIMEOUT_SHARE = 1 / 4
DEFAULT_LATENCY_SECONDS = 0.05  # assumed until the first response
IDLE_RESET_SECONDS = 30.0


@dataclass(slots=True, eq=False)
class Round:
    """A group of requests that started consecutively.

    A round is evaluated only after all of its requests have ended, so that the slowest one is included.
    """

    unstarted_count: int
    in_flight_count: int = 0
    peak_concurrency: int = 0
    answered_count: int = 0
    failed_count: int = 0
    throttled_count: int = 0  # included in `failed_count`
    failed_seconds: float = 0.0  # the total latency of the failed requests
    latency_sum: float = 0.0  # the total latency of the answered requests
    latency_square_sum: float = 0.0

    @property
    def failure_share(self) -> float:
        return self.failed_count / (self.answered_count + self.failed_count)

    def get_latency_range(self) -> tuple[float, float]:
        """Return the confidence interval of the mean latency: two standard errors on each side."""
        mean = self.latency_sum / self.answered_count
        margin = 2 * sqrt(
            max(self.latency_square_sum / self.answered_count - mean * mean, 0) / self.answered_count
        )
        return mean - margin, mean + margin


class _Reduction(NamedTuple):
    previous_size: float
    failure_share: float  # the failure share of the round that caused the reduction
    # The thresholds that `was_ineffective` applies to the round after the reduction.
    ineffective_capacity_ratio: float
    ineffective_failure_share: float

    def was_ineffective(self, capacity_ratio: float, failure_share: float) -> bool:
        """Return True if the round after the reduction shows no improvement."""
        return failure_share >= self.ineffective_failure_share or (
            capacity_ratio < 1 and capacity_ratio <= self.ineffective_capacity_ratio
        )


@dataclass(slots=True, eq=False)
class CongestionWindow:
    timeout: float = 15.0  # the request timeout, in seconds
    size: float = INITIAL_WINDOW
    latency: float = DEFAULT_LATENCY_SECONDS  # the mean latency of the last evaluated round that had answers
    _in_slow_start: bool = True
    _baseline_latency: float = inf
    _latency_limit: float = inf
    _baseline_failure_share: float = 0.0
    _recent_failure_share: float = 0.0  # a moving average over approximately the last round
    _rounds: deque[Round] = field(default_factory=deque)  # unevaluated rounds since the last reduction
    _reduction: _Reduction | None = None  # the last reduction, until the next round has been evaluated

    def record_start(self, concurrency: int, idle_seconds: float) -> Round:
        """Count a request, and return its round for `record_end`. `concurrency` includes this request."""
        if idle_seconds > IDLE_RESET_SECONDS:
            self.size, self._in_slow_start, self._reduction = INITIAL_WINDOW, True, None
        if not self._rounds or not self._rounds[-1].unstarted_count:
            min_count = TRIAL_REQUEST_COUNT if self._reduction else INITIAL_WINDOW
            self._rounds.append(Round(max(int(self.size), min_count)))
        current = self._rounds[-1]
        current.unstarted_count -= 1
        current.in_flight_count += 1
        if concurrency > current.peak_concurrency:
            current.peak_concurrency = concurrency
        return current

    def record_end(self, round_: Round, outcome: Outcome, latency: float, is_limiting: bool) -> None:
        """`is_limiting` is True if deliveries are waiting because the window is full or nearly full."""
        round_.in_flight_count -= 1
        if outcome is not Outcome.NOT_SENT:
            if has_failed := outcome is not Outcome.ANSWERED:
                round_.failed_count += 1
                round_.throttled_count += outcome is Outcome.THROTTLED
                round_.failed_seconds += latency
            else:
                round_.answered_count += 1
                round_.latency_sum += latency
                round_.latency_square_sum += latency * latency
                if self._baseline_latency == inf:
                    self.latency = round_.latency_sum / round_.answered_count
            self._recent_failure_share += (has_failed - self._recent_failure_share) / (
                self.size + INITIAL_WINDOW
            )
            if is_limiting and outcome is not Outcome.UNANSWERED:
                self._grow(latency, has_failed)
        rounds = self._rounds
        while rounds and not rounds[0].unstarted_count and not rounds[0].in_flight_count:
            self._evaluate_round(rounds.popleft())

    def _grow(self, latency: float, has_failed: bool) -> None:
        limit = self._latency_limit if self._latency_limit < inf else self.timeout * TOLERATED_TIMEOUT_SHARE
        is_failing = self._recent_failure_share > self._baseline_failure_share + TOLERATED_FAILURE_SHARE
        if latency <= limit and not is_failing and not self._reduction:
            # A failure grows the window by the baseline failure share. Otherwise, the window of a receiver
            # that always fails would never grow, and its first attempts would be delayed.
            step = self._baseline_failure_share if has_failed else 1
            self.size = min(
                self.size + step * (1 if self._in_slow_start else GROWTH_AFTER_CONGESTION), MAX_WINDOW
            )

    def _evaluate_round(self, round_: Round) -> None:
        if not (count := round_.answered_count + round_.failed_count):
            return
        reduction, self._reduction = self._reduction, None
        upper_latency = inf
        capacity_ratio = 1.0  # the share of the round's concurrency that the receiver could serve
        if round_.answered_count:
            self.latency = round_.latency_sum / round_.answered_count
            lower_latency, upper_latency = round_.get_latency_range()
            if lower_latency > self._latency_limit:
                capacity_ratio = self._baseline_latency / self.latency
        failure_share = round_.failure_share
        excess_failure_count = (failure_share - self._baseline_failure_share) * count
        if has_excess_failures := excess_failure_count > TOLERATED_FAILURE_SHARE * count + 0.5:
            capacity_ratio *= (1 - failure_share) / (1 - self._baseline_failure_share)
        # A 429 always indicates overload, even if the last reduction did not help. Excess failures also do,
        # if the mean latency is more than half of the timeout.
        is_near_timeout = round_.latency_sum + round_.failed_seconds > count * self.timeout / 2
        is_overloaded = round_.throttled_count or (has_excess_failures and is_near_timeout)
        if is_near_timeout and not round_.answered_count and self._in_slow_start:
            # This is an outage. The circuit breaker limits the requests, so no further reduction is needed.
            self.size = min(self.size, INITIAL_WINDOW)
        elif reduction and not is_overloaded and reduction.was_ineffective(capacity_ratio, failure_share):
            self.size = reduction.previous_size
            self._reset_baseline((failure_share + reduction.failure_share) / 2, upper_latency)
        elif capacity_ratio == 1:
            if round_.answered_count:
                self._baseline_failure_share *= BASELINE_FAILURE_DECAY
            if upper_latency < self._baseline_latency:
                self._set_baseline_latency(upper_latency)
            if round_.peak_concurrency < self.size / 4:  # the window is underused
                self.size, self._in_slow_start = max(self.size / 2, min(self.size, INITIAL_WINDOW)), True
        elif round_.peak_concurrency == 1 and not is_overloaded:
            self._reset_baseline(failure_share, upper_latency)
        else:
            self._reduce(round_, capacity_ratio, has_excess_failures)

    def _reduce(self, round_: Round, capacity_ratio: float, has_excess_failures: bool) -> None:
        concurrency, failure_share = round_.peak_concurrency, round_.failure_share
        size = max(round(concurrency * max(capacity_ratio, MIN_REDUCTION_FACTOR)), 1)
        # Predict the next round's values, assuming that concurrency is the cause. The reduction is effective
        # if it achieves more than half of the expected improvement.
        expected_capacity_ratio = min(capacity_ratio * concurrency / size, 1)
        expected_failure_share = max(1 - (1 - failure_share) * concurrency / size, 0)
        self._reduction = _Reduction(
            self.size,
            failure_share,
            ineffective_capacity_ratio=(capacity_ratio + expected_capacity_ratio) / 2,
            ineffective_failure_share=(failure_share + expected_failure_share) / 2
            if has_excess_failures
            else inf,
        )
        self.size = min(self.size, size)
        # Use slow start after an outage or random failures, because neither indicates a capacity limit.
        is_flaky = has_excess_failures and self._baseline_failure_share > TOLERATED_FAILURE_SHARE / 2
        self._in_slow_start = is_flaky or (self._in_slow_start and not round_.answered_count)
        self._rounds.clear()  # the requests of these rounds started under the old window size

    def _reset_baseline(self, failure_share: float, latency: float) -> None:
        self._baseline_failure_share, self._in_slow_start = failure_share, True
        if latency < inf:
            self._set_baseline_latency(latency)
        self._rounds.clear()

    def _set_baseline_latency(self, latency: float) -> None:
        tolerated_delay = max(latency, TOLERATED_DELAY_SECONDS)
        self._baseline_latency = latency
        self._latency_limit = latency + min(
            tolerated_delay, (self.timeout - latency) * TOLERATED_TIMEOUT_SHARE
        )
