"""Enforces the delivery order of an `ordered` endpoint.

A delivery is released (queued for sending) only after all earlier deliveries with the same key have ended.

A pending delivery is in memory, in the backlog, or in both. Only the keys with a delivery in memory have a
`KeyQueue`, so a key that waits for a retry uses no memory. Two invariants guarantee the order:

- In memory, a delivery is released only if its sequence number is below `KeyQueue.bound`.
- If a delivery has a backlog row, so does each earlier pending delivery of its key. So after a crash, the
  backlog holds each key's earliest pending deliveries, and Kafka holds the rest.
"""

from bisect import insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from math import inf
from operator import attrgetter
from typing import Protocol

_get_sequence = attrgetter("sequence")


class Sequenced(Protocol):
    order_key: int
    # The delivery's position within `order_key`, starting at 1. If the event has no key, `sequence` is 0 and
    # `order_key` is unique to the delivery.
    sequence: int
    has_backlog_row: bool


class OrderListener[T](Protocol):
    def release_delivery(self, delivery: T, /) -> None:
        """Queue `delivery` for sending. When its request ends, call `finish` or `record_stored`."""

    def withdraw_delivery(self, delivery: T, /) -> bool:
        """Undo `release_delivery`. Returns False if the request of `delivery` has already started."""

    def persist_delivery(self, delivery: T, /) -> None:
        """Buffer a backlog row for `delivery`, which stays in memory."""

    def evict_delivery(self, delivery: T, /) -> None:
        """Remove the waiting `delivery` from memory, and buffer a backlog row unless it has one."""


class RowAction(Enum):
    """The action to take for a fetched backlog row."""

    LOAD = auto()
    SKIP = auto()  # the delivery has ended, or is already in memory
    BLOCK = auto()  # the row is not due, or an earlier run of the delivery is in memory


@dataclass(frozen=True, slots=True)
class FetchLimits:
    first_rows: int  # the maximum number of rows that can be released immediately (one per key)
    later_rows: int  # the maximum number of rows that must wait for an earlier delivery of their key
    per_key: int  # the maximum number of `later_rows` for one key
    stalled_before: float  # later rows are not fetched for a key that has made no progress since this time


@dataclass(slots=True, eq=False)
class KeyQueue[T]:
    # A lower bound on the sequence numbers of this key's pending deliveries that are not in memory. It is 0
    # if they are unknown, and `inf` if there are none.
    bound: float
    progress_at: float
    released: list[T] = field(default_factory=list)  # queued for sending, or in flight
    waiting: list[T] = field(default_factory=list)  # sorted by sequence number
    has_unread_rows: bool = False  # the last fetch stopped at its row limit
    is_fetching: bool = False


class KeyOrder[T: Sequenced]:
    def __init__(self, listener: OrderListener[T]) -> None:
        self._listener = listener
        self.queues: dict[int, KeyQueue[T]] = {}
        self.waiting_count = 0
        self.may_have_rows = False  # if False, the endpoint has no backlog rows, so a new key needs no fetch
        self.is_saturated = False  # the backlog has more due keys than the last fetch could load
        self.refill_keys: set[int] = set()  # the keys for which a fetch might find the next delivery
        # These three dicts track the deliveries that were moved to the backlog, but whose rows a fetch might
        # not see yet. Each maps a key to the lowest sequence number of those deliveries.
        self._unsaved: dict[int, int] = {}
        self._saving: dict[int, int] = {}
        self._saved_during_fetch: dict[int, int] | None = None  # None while no fetch is in progress

    def can_add(self, delivery: T, max_waiting: int) -> bool:
        """Return False if a delivery from Kafka should go to the backlog instead."""
        if (queue := self.queues.get(delivery.order_key)) is None:
            return not (self.is_saturated and delivery.sequence)
        return len(queue.waiting) < max_waiting and not queue.has_unread_rows

    def add(self, delivery: T, now: float) -> None:
        """Add a delivery from Kafka."""
        key = delivery.order_key
        if (queue := self.queues.get(key)) is None:
            queue = self.queues[key] = KeyQueue(0 if self.may_have_rows and delivery.sequence else inf, now)
            if not queue.bound:
                self.refill_keys.add(key)
        self._insert(queue, delivery)
        self._advance(key, queue)

    def adopt(self, delivery: T, now: float) -> None:
        """Add a delivery whose request started before the endpoint became ordered."""
        self._open_queue(delivery.order_key, now).released.append(delivery)

    def _open_queue(self, key: int, now: float) -> KeyQueue[T]:
        if (queue := self.queues.get(key)) is None:
            queue = self.queues[key] = KeyQueue(0, now)
        return queue

    def take_next(self, delivery: T) -> T | None:
        """Release and return the next delivery of the same key, if any, to add to the batch of `delivery`."""
        return self._pop_next(self.queues[delivery.order_key])

    def requeue(self, delivery: T) -> None:
        """Move `delivery` from `released` back to `waiting`. Requeue a batch in reverse order."""
        queue = self.queues[delivery.order_key]
        queue.released.remove(delivery)
        self._insert(queue, delivery)
        self._advance(delivery.order_key, queue)

    def finish(self, delivery: T, now: float) -> None:
        """Record that `delivery` has reached a terminal state. It need not be in memory."""
        if queue := self.queues.get(key := delivery.order_key):
            if delivery in queue.released:
                queue.released.remove(delivery)
                queue.progress_at = now
            if queue.bound < inf:
                self.refill_keys.add(key)
            self._advance(key, queue)

    def record_stored(self, delivery: T) -> None:
        """Record that `delivery` is pending in the backlog, and is not in memory."""
        key, sequence = delivery.order_key, delivery.sequence
        self.may_have_rows = True
        if sequence < self._unsaved.get(key, inf):
            self._unsaved[key] = sequence
        if (queue := self.queues.get(key)) is None:
            return
        if delivery in queue.released:
            queue.released.remove(delivery)
        # `delivery` (for example, a replay) can be earlier than the released delivery. Withdraw the released
        # one if its request has not started. If several are released, they belong to a batch in flight.
        elif (
            len(queue.released) == 1
            and queue.released[0].sequence > sequence
            and self._listener.withdraw_delivery(queue.released[0])
        ):
            self._insert(queue, queue.released.pop())
        queue.bound = min(queue.bound, sequence)
        self._evict_from(key, queue, sequence)
        self._persist_queue(queue)
        self._advance(key, queue)

    def evict_waiting(self, keep_count: int, stalled_before: float = -inf) -> None:
        """Evict waiting deliveries until at most `keep_count` remain.

        Also evict the waiting deliveries of each key that has made no progress since `stalled_before`.
        """
        for key, queue in list(self.queues.items()):
            if queue.progress_at < stalled_before or self.waiting_count > keep_count:
                self._evict_from(key, queue, 0)
                self.refill_keys.discard(key)
                self._advance(key, queue)

    def _evict_from(self, key: int, queue: KeyQueue[T], min_sequence: float) -> None:
        waiting, sequence = queue.waiting, None
        while waiting and waiting[-1].sequence >= min_sequence:
            self.waiting_count -= 1
            sequence = waiting[-1].sequence
            self._listener.evict_delivery(waiting.pop())
        if sequence is not None:
            self.may_have_rows, queue.bound = True, min(queue.bound, sequence)
            self._unsaved[key] = min(self._unsaved.get(key, sequence), sequence)
            self._persist_queue(queue)

    def _persist_queue(self, queue: KeyQueue[T]) -> None:
        for delivery in chain(reversed(queue.waiting), reversed(queue.released)):
            if delivery.has_backlog_row:  # every earlier delivery then has a row too
                break
            self._listener.persist_delivery(delivery)

    def _insert(self, queue: KeyQueue[T], delivery: T) -> None:
        insort(queue.waiting, delivery, key=_get_sequence)
        self.waiting_count += 1

    def _pop_next(self, queue: KeyQueue[T]) -> T | None:
        if not queue.waiting or queue.waiting[0].sequence >= queue.bound:
            return None
        self.waiting_count -= 1
        queue.released.append(delivery := queue.waiting.pop(0))
        return delivery

    def _advance(self, key: int, queue: KeyQueue[T]) -> None:
        if queue.released:
            return
        if delivery := self._pop_next(queue):
            self._listener.release_delivery(delivery)
        elif not queue.waiting and not queue.is_fetching and key not in self.refill_keys:
            del self.queues[key]

    @property
    def has_rows_invisible_to_fetch(self) -> bool:
        return bool(self._unsaved or self._saving or self._saved_during_fetch)

    def begin_checkpoint(self) -> None:
        self._saving, self._unsaved = self._unsaved, {}

    def commit_checkpoint(self) -> bool:
        """Call after the checkpoint has committed. Returns True if a fetch can now find more rows."""
        saved, self._saving = self._saving, {}
        self.refill_keys.update(saved.keys() & self.queues.keys())
        if (recent := self._saved_during_fetch) is not None:
            for key, sequence in saved.items():
                recent[key] = min(recent.get(key, sequence), sequence)
        return bool(saved)

    def begin_fetch(self, due_keys: Iterable[int], limits: FetchLimits, now: float) -> dict[int, int]:
        """Return the number of rows to fetch for each key. A key's rows start at its queue's `bound`.

        `due_keys` are keys that are not in memory and whose first rows are due. If the backlog has more due
        keys than can be loaded, `due_keys` take priority over refilling a key whose queue is empty.
        """
        self._saved_during_fetch = {}
        idle_keys, busy_keys, counts = [key for key in due_keys if key not in self.queues], [], {}
        for key in idle_keys:
            self._open_queue(key, now)
        refill_keys, self.refill_keys = self.refill_keys, set()
        for key in refill_keys:
            queue = self.queues[key]
            if queue.bound == inf:  # the previous fetch found the key's last row
                self._advance(key, queue)
            elif queue.released:
                if 2 * len(queue.waiting) <= limits.per_key and queue.progress_at >= limits.stalled_before:
                    busy_keys.append(key)
            elif queue.waiting and not queue.bound:
                counts[key] = 1  # check whether the backlog has an earlier delivery; usually it has none
            elif queue.waiting or (not self.is_saturated and len(idle_keys) < limits.first_rows):
                idle_keys.append(key)
            else:
                del self.queues[key]
        busy_keys = busy_keys[: limits.later_rows]
        share = min(limits.later_rows // max(len(idle_keys) + len(busy_keys), 1), limits.per_key)
        counts |= dict.fromkeys(idle_keys, 1 + share) | dict.fromkeys(busy_keys, max(share, 1))
        for key in counts:
            self.queues[key].is_fetching = True
        return counts

    def apply_fetch(
        self,
        key: int,
        rows: Iterable[T],
        is_complete: bool,
        get_action: Callable[[T], RowAction],
    ) -> None:
        """Load the `rows` that were fetched for `key`. `is_complete` means that the key has no later row."""
        queue = self.queues[key]
        bound, has_unread_rows = queue.bound, not is_complete
        for row in rows:
            if row.sequence >= self._get_min_invisible_sequence(key):
                bound, has_unread_rows = inf, False
                break
            action = get_action(row)
            if action is RowAction.BLOCK:
                bound, has_unread_rows = row.sequence, False
                self._evict_from(key, queue, bound)
                break
            if action is RowAction.LOAD:
                self._insert(queue, row)
            bound = row.sequence + 1
        else:
            bound = inf if is_complete else bound
        queue.bound, queue.has_unread_rows = (
            min(bound, self._get_min_invisible_sequence(key)),
            has_unread_rows,
        )
        queue.is_fetching = False
        if has_unread_rows and not (queue.waiting and queue.waiting[0].sequence < queue.bound):
            self.refill_keys.add(key)
        self._advance(key, queue)

    def end_fetch(self) -> None:
        """Call after `apply_fetch` has been called for each key that `begin_fetch` returned."""
        self._saved_during_fetch = None

    def _get_min_invisible_sequence(self, key: int) -> float:
        recent = self._saved_during_fetch or {}
        return min(self._unsaved.get(key, inf), self._saving.get(key, inf), recent.get(key, inf))
