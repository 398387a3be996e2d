"""Tracks the events that the fan-out has skipped and must route later, by tenant and partition.

A position identifies one event: it combines the offset of a record with the event's index in that record.
A range is a half-open interval of positions.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache

from tidings.core.markers import hash_identifier
from tidings.storage import deferred_ranges
from tidings.storage.availability import retry_while_blocked
from tidings.storage.deferred_ranges import Range, RangeChange, RangeKey
from tidings.storage.pool import Pool

_INDEX_BITS = 20  # a record holds far fewer than 2^20 events


def get_first_position(offset: int) -> int:
    """Return the position of the first event of the record at `offset`. Each later event adds 1."""
    return offset << _INDEX_BITS


def get_offset(position: int) -> int:
    return position >> _INDEX_BITS


@lru_cache(maxsize=4096)
def hash_tenant(kind: str, owner: str) -> str:
    """Return the tenant hash of the (`kind`, `owner`) pair.

    Each pair is a separate tenant, so slow filters on one event kind do not delay the owner's other kinds.
    """
    return hash_identifier(f"{kind}:{owner}")


class DeferredRanges:
    """The stored ranges of all partitions, with this process's unsaved changes applied."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = asyncio.Lock()  # held while reading or writing the table
        self._unsaved: dict[RangeKey, list[RangeChange]] = {}
        self.ranges: dict[RangeKey, Range] = {}
        self.has_changed = asyncio.Event()  # set when a range may have been added

    def mark_skipped(self, key: RangeKey, position: int) -> None:
        self._add_change(RangeChange(key, Range(position, position + 1), is_routed=False))
        self.has_changed.set()

    def mark_routed(self, key: RangeKey, span: Range) -> None:
        """Call once the deliveries of the tenant's events in `span` are in the producer's buffer."""
        self._add_change(RangeChange(key, span, is_routed=True))

    def _add_change(self, change: RangeChange) -> None:
        self._apply_change(change)
        changes = self._unsaved.setdefault(change.key, [])
        if changes and changes[-1].is_routed == change.is_routed:
            previous, span = changes[-1].span, change.span
            if not change.is_routed or previous.end == span.start:
                merged = Range(min(previous.start, span.start), max(previous.end, span.end))
                changes[-1] = change._replace(span=merged)
                return
        changes.append(change)

    def _apply_change(self, change: RangeChange) -> None:
        key, span, is_routed = change
        current = self.ranges.get(key)
        if not is_routed:
            current = current or span
            self.ranges[key] = Range(min(current.start, span.start), max(current.end, span.end))
        elif current and span.start <= current.start < span.end:
            if current.end <= span.end:
                del self.ranges[key]
            else:
                self.ranges[key] = Range(span.end, current.end)

    async def load(self) -> dict[RangeKey, Range]:
        """Reload `ranges` from the table, which other processes also change, and reapply the unsaved changes.

        Returns the ranges as they are stored, without the unsaved changes.
        """
        async with self._lock:
            stored = await retry_while_blocked(self._pool, lambda: deferred_ranges.read_ranges(self._pool))
            self.ranges = dict(stored)
            for changes in self._unsaved.values():
                for change in changes:
                    self._apply_change(change)
        if self.ranges:
            self.has_changed.set()
        return stored

    async def save(self, flush: Callable[[], Awaitable[None]]) -> None:
        """Call `flush`, and then store the changes that were made before that call.

        `flush` must write the buffered deliveries to Kafka.
        """
        async with self._lock:
            saving, self._unsaved = self._unsaved, {}
            try:
                await flush()
                if changes := [change for key_changes in saving.values() for change in key_changes]:
                    await retry_while_blocked(
                        self._pool, lambda: deferred_ranges.apply_changes(self._pool, changes)
                    )
            except BaseException:
                # Restore the changes, or the next caller would acknowledge events whose range was not stored.
                for key, key_changes in saving.items():
                    self._unsaved[key] = key_changes + self._unsaved.get(key, [])
                raise
