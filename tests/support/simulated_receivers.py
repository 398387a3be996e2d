"""Models of receivers. `respond(now, rng)` returns a request's outcome and its latency in seconds."""

import heapq
import math
from dataclasses import dataclass, field

from tidings.pipeline.sender.scheduler.outcome import Outcome

TIMEOUT_SECONDS = 15.0
REJECTION_LATENCY_SECONDS = 0.002


@dataclass
class SteadyReceiver:
    """Serves any number of requests at once. `jitter` is the sigma of a log-normal latency with that mean."""

    latency: float
    jitter: float = 0.0
    failure_rate: float = 0.0
    failure: Outcome = Outcome.OVERLOADED

    def respond(self, now, rng):
        latency = self.latency * rng.lognormvariate(-(self.jitter**2) / 2, self.jitter)
        if rng.random() >= self.failure_rate:
            return Outcome.ANSWERED, latency
        return self.failure, math.inf if self.failure is Outcome.UNANSWERED else latency


@dataclass
class HangingReceiver:
    def respond(self, now, rng):
        return Outcome.UNANSWERED, math.inf


@dataclass
class WorkerPoolReceiver:
    """Queues what its workers cannot serve, and also serves requests that the sender has abandoned."""

    worker_count: int
    latency: float
    jitter: float = 0.0
    rejects_when_busy: bool = False
    _free_at: list = field(default_factory=list)

    @property
    def capacity(self):
        return self.worker_count / self.latency

    def respond(self, now, rng):
        self._free_at = self._free_at or [0.0] * self.worker_count
        if self.rejects_when_busy and self._free_at[0] > now:
            return Outcome.OVERLOADED, REJECTION_LATENCY_SECONDS
        finish_at = max(now, self._free_at[0]) + self.latency * rng.lognormvariate(
            -(self.jitter**2) / 2, self.jitter
        )
        heapq.heapreplace(self._free_at, finish_at)
        return Outcome.ANSWERED, finish_at - now


@dataclass
class RateLimitedReceiver:
    """A token bucket that holds one second of `capacity`, and returns 429 when it is empty."""

    capacity: float
    latency: float
    _tokens: float = 0.0
    _refilled_at: float = -math.inf

    def respond(self, now, rng):
        self._tokens = min(self._tokens + (now - self._refilled_at) * self.capacity, self.capacity)
        self._refilled_at = now
        if self._tokens < 1:
            return Outcome.THROTTLED, REJECTION_LATENCY_SECONDS
        self._tokens -= 1
        return Outcome.ANSWERED, self.latency


@dataclass
class SwitchingReceiver:
    """Behaves as `before` until `switch_at`, and as `after` from then on."""

    before: object
    switch_at: float
    after: object

    def respond(self, now, rng):
        return (self.before if now < self.switch_at else self.after).respond(now, rng)
