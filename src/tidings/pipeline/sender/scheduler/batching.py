"""Decides how many deliveries a batch contains, and how long a partial batch waits for more."""

from dataclasses import dataclass, field
from math import inf

MAX_BATCH_BYTES = 1024 * 1024
# After a 413, each successful full batch raises `Batching.limit` by this fraction, up to `max_events`.
LIMIT_GROWTH = 1 / 32
# The maximum time that a delivery from the backlog waits for its batch to fill. It waits only if the backlog
# may have more due rows.
BACKLOG_LINGER_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class Batching:
    max_events: int
    max_wait_seconds: float
    waiting_bytes: int = 0  # the total body size of the endpoint's waiting deliveries
    flushed_at: float = -inf  # deliveries read at or before this time do not wait for the batch to fill
    capacity: int = field(init=False)  # the estimated delivery count of a full batch; used for prefetching
    _limit: float = field(init=False)

    def __post_init__(self) -> None:
        self._limit = self.capacity = self.max_events

    @property
    def limit(self) -> int:
        return int(self._limit)

    def is_full(self, count: int, byte_count: int) -> bool:
        return count >= self.limit or byte_count >= MAX_BATCH_BYTES

    def get_deadline(self, read_at: float, max_wait_seconds: float = inf) -> float:
        """Return the time at which a delivery that was read at `read_at` stops waiting for a fuller batch."""
        return 0 if read_at <= self.flushed_at else read_at + min(self.max_wait_seconds, max_wait_seconds)

    def record_start(self, count: int, byte_count: int) -> None:
        self.capacity = count if byte_count >= MAX_BATCH_BYTES else self.limit

    def record_too_large(self, count: int) -> None:
        """Halve the limit after a 413 for a batch of `count` deliveries."""
        self._limit = max(min(self._limit, count // 2), 1)

    def record_success(self, count: int) -> None:
        if count >= self.limit:
            self._limit = min(self._limit * (1 + LIMIT_GROWTH), self.max_events)
