"""Queues one endpoint's deliveries in memory, and limits when they start."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from typing import Protocol

from tidings.pipeline.sender.scheduler.batching import BACKLOG_LINGER_SECONDS, Batching
from tidings.pipeline.sender.scheduler.circuit_breaker import CircuitBreaker
from tidings.pipeline.sender.scheduler.congestion_window import INITIAL_WINDOW, CongestionWindow
from tidings.pipeline.sender.scheduler.key_order import KeyOrder, Sequenced

# The rate limiter compensates for at most this much timer delay, so that late timers cost no throughput.
MAX_TIMER_LATENESS_SECONDS = 0.01
STALL_THRESHOLD_SECONDS = 1.0


class Schedulable(Sequenced, Protocol):
    slot_count: float  # the scheduler slots that this delivery uses in flight; more than 1 for a large body
    body_size: int
    read_at: float
    is_replay: bool


@dataclass(slots=True, eq=False)
class EndpointQueue[T: Schedulable]:
    internal_id: str
    tenant: str = ""
    is_paused: bool = False
    rate_limit: float | None = None  # requests per second
    next_start_at: float = 0.0  # the earliest start that `rate_limit` allows
    held_until: float = 0.0  # no request starts before this time; set by `Retry-After` or an internal error

    from_kafka: deque[T] = field(default_factory=deque)
    from_backlog: deque[T] = field(default_factory=deque)
    has_due_backlog: bool = False  # the backlog may have due rows that are not loaded yet
    order: KeyOrder[T] | None = None  # releases an ordered endpoint's deliveries to the two queues above
    batching: Batching | None = None

    window: CongestionWindow = field(default_factory=CongestionWindow)
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)
    in_flight_count: int = 0
    blocked_count: int = 0  # requests in flight that are waiting for a connection or for the tenant pacer
    # A request cools down if it ends as OVERLOADED or THROTTLED in less than the receiver's mean latency. It
    # occupies the window until the mean latency has elapsed. Without this cooldown, fast rejections would
    # raise the request rate.
    cooling_down_count: int = 0
    # Updated when a request ends. Also updated when a request starts while no other request is in flight.
    active_at: float = 0.0
    _is_backlog_next: bool = False

    @property
    def waiting_count(self) -> int:
        return len(self.from_kafka) + len(self.from_backlog)

    @property
    def not_before(self) -> float:
        return max(self.next_start_at, self.held_until)

    def get_free_window(self) -> int:
        size = min(self.window.size, INITIAL_WINDOW) if self.breaker.failure_count else self.window.size
        return int(size) - self.in_flight_count - self.cooling_down_count

    def is_stalled(self, now: float) -> bool:
        """Return True if requests are in flight and `now - active_at` far exceeds the mean latency."""
        elapsed = now - self.active_at
        return (
            elapsed > STALL_THRESHOLD_SECONDS
            and self.in_flight_count > 0
            and elapsed > 2 * self.window.latency
        )

    def requires_probe_slot(self, now: float) -> bool:
        """Return True if the receiver is unresponsive. Its requests must then use the probe slot pool."""
        return self.breaker.failure_count > 0 or self.is_stalled(now)

    def set_batching(self, batching: Batching | None) -> None:
        self.batching = batching
        if batching:
            held_back = (queue.waiting for queue in self.order.queues.values()) if self.order else ()
            waiting = chain(self.from_kafka, self.from_backlog, *held_back)
            batching.waiting_bytes = sum(delivery.body_size for delivery in waiting)

    def get_linger_deadline(self, batching: Batching) -> float:
        """Return the time until which the next request waits for more deliveries."""
        count = self.waiting_count + (self.order.waiting_count if self.order else 0)
        if batching.is_full(count, batching.waiting_bytes):
            return 0
        deadline = batching.get_deadline(self.from_kafka[0].read_at) if self.from_kafka else inf
        if self.from_backlog:
            max_wait_seconds = BACKLOG_LINGER_SECONDS if self.has_due_backlog else 0
            return min(deadline, batching.get_deadline(self.from_backlog[0].read_at, max_wait_seconds))
        return deadline

    def pop_request(self, now: float) -> list[T]:
        """Dequeue the deliveries of one request, and advance `next_start_at`.

        The last delivery may make a batch larger than MAX_BATCH_BYTES. The exact size is known only after
        rendering, so the caller must requeue the deliveries that do not fit.
        """
        if self.rate_limit:
            lateness = min(MAX_TIMER_LATENESS_SECONDS, 0.1 / self.rate_limit)
            self.next_start_at = max(self.next_start_at, now - lateness) + 1 / self.rate_limit
        deliveries = [self._pop_next()]
        if batching := self.batching:
            byte_count = deliveries[0].body_size
            while not batching.is_full(len(deliveries), byte_count):
                delivery = self.order.take_next(deliveries[-1]) if self.order else None
                if delivery is None and not self.waiting_count:
                    break
                deliveries.append(delivery or self._pop_next())
                byte_count += deliveries[-1].body_size
            batching.record_start(len(deliveries), byte_count)
            batching.waiting_bytes -= byte_count
        return deliveries

    def _pop_next(self) -> T:
        """Dequeue from `from_kafka` and `from_backlog` alternately.

        A replay at the front of `from_backlog` waits until `from_kafka` is empty.
        """
        if self.from_kafka and self.from_backlog:
            self._is_backlog_next = not self._is_backlog_next and not self.from_backlog[0].is_replay
            return (self.from_backlog if self._is_backlog_next else self.from_kafka).popleft()
        return (self.from_kafka or self.from_backlog).popleft()

    def estimate_starts(self, now: float, seconds: float) -> int:
        """Estimate how many requests this endpoint can start within `seconds`, at its current throughput."""
        if self.is_paused or self.not_before > now + seconds:
            return 0
        count = max(self.get_free_window(), 0)
        if not self.requires_probe_slot(now):
            count += int(seconds * self.window.size / max(self.window.latency, 1e-4))
        return min(count, int(seconds * self.rate_limit) + 1) if self.rate_limit else count
