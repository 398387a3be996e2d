"""Buffers changes to the backlog until the next checkpoint writes them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from tidings.core import clock
from tidings.core.cache import TwoGenerationCache
from tidings.core.marker_index import Markers
from tidings.kafka.topology import get_partition
from tidings.pipeline.sender.state import PendingDelivery
from tidings.pipeline.stage import SnapshotWriter
from tidings.storage import backlog, backlog_events, backlog_order, backlog_queues
from tidings.storage.backlog_events import CompressedEvent, EventKey
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import Connection

MAX_UNSAVED_BYTES = 8 * 1024 * 1024
_ROW_CHANGE_BYTES = 200  # estimated memory of one buffered row change
RECENT_EVENT_CACHE_SIZE = 20_000


def _is_erased(row: backlog.Row, markers: Markers) -> bool:
    return row.event_id < markers.erased_id_bound and markers.is_erased(
        backlog_events.decompress_event(row.event.data)
    )


@dataclass(slots=True)
class _Changes:
    # The key of these three dicts is the delivery id.
    upserts: dict[str, backlog.Row] = field(default_factory=dict)
    deletes: dict[str, tuple[str, str, int]] = field(default_factory=dict)  # (endpoint, delivery id, run)
    reschedules: dict[str, backlog.Schedule] = field(default_factory=dict)

    events: dict[str, CompressedEvent] = field(default_factory=dict)  # the events of `upserts`, by event id
    shared_event_keys: set[EventKey] = field(default_factory=set)  # events that several rows reference
    conversions: list[backlog_order.Conversion] = field(default_factory=list)
    # For each of these endpoints, the checkpoint converts one page of rows from ordered to unordered.
    unordered_endpoints: set[str] = field(default_factory=set)
    # Endpoints with an ordered row that the checkpoint may have unblocked. `save_changes` sets this field.
    unblocked_endpoints: set[str] = field(default_factory=set)
    cleanup_partitions: Collection[int] = ()
    byte_count: int = 0


class BacklogWriter:
    def __init__(self, config_cache: ConfigCache, partition_count: int) -> None:
        self._config_cache, self._partition_count = config_cache, partition_count
        # `_unsaved` collects changes for the next snapshot. `_saving` is the snapshot being committed.
        self._unsaved, self._saving = _Changes(), _Changes()
        self.snapshot_count = self.commit_count = 0
        # The hash of (event id, partition) for each recent row. The cache detects events that several rows
        # share, even if different checkpoints write those rows.
        self._recent_events = TwoGenerationCache[int, bool](RECENT_EVENT_CACHE_SIZE)

    @property
    def is_full(self) -> bool:
        return self._unsaved.byte_count > MAX_UNSAVED_BYTES

    def store(self, pending: PendingDelivery, retry_at: int | None = None, can_expedite: bool = True) -> None:
        """Buffer the backlog row of `pending`. The row is due at `retry_at`, or now if `retry_at` is None.

        With `can_expedite`, the row also becomes due when its endpoint recovers.
        """
        delivery, changes = pending.delivery, self._unsaved
        event = delivery.event
        due_at = retry_at or min(event.log_append_time, clock.get_time_ms())
        if pending.has_backlog_row:
            self.reschedule(pending, due_at, can_expedite)
            return
        if (compressed := changes.events.get(event.id)) is None:
            compressed = changes.events[event.id] = backlog_events.compress_event(event)
            changes.byte_count += compressed.size
        partition = get_partition(delivery.endpoint, self._partition_count)
        if self._recent_events.get(key_hash := hash(key := (event.id, partition))):
            changes.shared_event_keys.add(key)
        else:
            self._recent_events.put(key_hash, True)
        if pending.is_replay:
            queue = backlog_queues.REPLAY_QUEUE
        else:
            queue = (
                backlog_queues.RETRY_QUEUE
                if pending.attempt_count or delivery.run
                else backlog_queues.FIRST_ATTEMPT_QUEUE
            )
        row = backlog.Row(
            delivery.endpoint,
            delivery.id,
            partition,
            delivery.generation,
            delivery.run,
            pending.attempt_count,
            queue,
            due_at,
            delivery.expires_at,
            can_expedite,
            delivery.trigger,
            delivery.issued_at,
            pending.order_key if pending.endpoint.is_ordered else None,
            pending.sequence if pending.endpoint.is_ordered else None,
            event.id,
            compressed,
        )
        earlier = changes.upserts.get(row.id)
        if earlier is None or (earlier.run, earlier.attempts) < (row.run, row.attempts):
            changes.upserts[row.id] = row
            changes.byte_count += _ROW_CHANGE_BYTES
        pending.has_backlog_row = True
        pending.release_offset()

    def reschedule(self, pending: PendingDelivery, due_at: int, can_expedite: bool = False) -> None:
        """Buffer an update that writes `due_at` and `pending.attempt_count` to the delivery's row.

        If `pending` has no row, an insert is buffered first.
        """
        if not pending.has_backlog_row:
            self.store(pending)
        delivery, changes = pending.delivery, self._unsaved
        row = changes.upserts.get(delivery.id)
        if row and (row.run, row.attempts) == (delivery.run, pending.attempt_count):
            # Update the buffered row too, because `reschedule_rows` can skip a row with the same `attempts`.
            changes.upserts[row.id] = row._replace(due_at=due_at)
        earlier = changes.reschedules.get(delivery.id)
        if earlier is None or (earlier.run, earlier.attempts) <= (delivery.run, pending.attempt_count):
            changes.reschedules[delivery.id] = backlog.Schedule(
                delivery.endpoint, delivery.id, delivery.run, pending.attempt_count, due_at, can_expedite
            )
            changes.byte_count += _ROW_CHANGE_BYTES

    def schedule_cleanup(self, partitions: Collection[int]) -> None:
        """Make the next checkpoint clean up after other transactions that changed rows in `partitions`.

        The cleanup deletes unreferenced events, and unblocks the first row of each changed ordering key.
        """
        self._unsaved.cleanup_partitions = partitions

    def request_checkpoint(self) -> int:
        """Prevent the next checkpoint from being skipped.

        Returns the value that `commit_count` will have once that checkpoint commits.
        """
        self._unsaved.byte_count += 1
        return self.snapshot_count + 1

    def convert_to_ordered(self, conversions: Collection[backlog_order.Conversion]) -> None:
        self._unsaved.conversions += conversions
        self._unsaved.byte_count += _ROW_CHANGE_BYTES * len(conversions)

    def convert_to_unordered(self, endpoint: str) -> None:
        self._unsaved.unordered_endpoints.add(endpoint)
        self._unsaved.byte_count += _ROW_CHANGE_BYTES

    def get_buffered_endpoints(self) -> set[str]:
        """Return the endpoints that have an uncommitted upsert or reschedule."""
        return {
            row.endpoint
            for changes in (self._unsaved, self._saving)
            for rows in (changes.upserts, changes.reschedules)
            for row in rows.values()
        }

    def delete(self, pending: PendingDelivery) -> None:
        if pending.has_backlog_row:
            delivery = pending.delivery
            self._unsaved.deletes[delivery.id] = delivery.endpoint, delivery.id, delivery.run
            self._unsaved.byte_count += _ROW_CHANGE_BYTES
        pending.release_offset()

    def get_outdated_ids(self, endpoints: Collection[str]) -> Iterator[str]:
        """Yield the delivery id of each outdated backlog row of `endpoints`.

        A committed row is outdated if it has an uncommitted reschedule, delete, or upsert. An upsert counts
        only if its `attempts` > 0.
        """
        for changes in self._unsaved, self._saving:
            yield from (id_ for id_, row in changes.reschedules.items() if row.endpoint in endpoints)
            yield from (id_ for id_, row in changes.deletes.items() if row[0] in endpoints)
            yield from (
                id_ for id_, row in changes.upserts.items() if row.attempts and row.endpoint in endpoints
            )

    def take_snapshot(self) -> SnapshotWriter | None:
        changes = self._saving = self._unsaved
        self._unsaved = _Changes()
        self.snapshot_count += 1

        async def save_changes(tx: Connection) -> None:
            if changes.upserts:
                markers = (await self._config_cache.wait_for_config()).markers
                rows = [row for row in changes.upserts.values() if not _is_erased(row, markers)]
                await backlog.upsert_rows(tx, rows, changes.shared_event_keys)
            await backlog.reschedule_rows(tx, changes.reschedules.values())
            event_keys, order_keys = await backlog.delete_rows(tx, changes.deletes.values())
            if changes.cleanup_partitions:
                event_keys |= await backlog_events.pop_cleanup_queue(tx, changes.cleanup_partitions)
                order_keys |= await backlog_order.pop_changed_keys(tx, changes.cleanup_partitions)
            await backlog_events.delete_unreferenced(tx, event_keys)
            await backlog_order.unblock_first_rows(tx, order_keys)
            changes.unblocked_endpoints = {endpoint for endpoint, _ in order_keys}
            await backlog_order.convert_to_ordered(tx, changes.conversions)
            for endpoint in changes.unordered_endpoints:
                await backlog_order.convert_to_unordered(tx, endpoint)

        return save_changes if changes.byte_count or changes.cleanup_partitions else None

    def pop_due_times(self, now: int) -> list[tuple[str, int]]:
        """Return (endpoint, due time) for each row that the last snapshot changed. Call after it commits."""
        saved, self._saving, self.commit_count = self._saving, _Changes(), self.snapshot_count
        return [
            *((row.endpoint, row.due_at) for row in saved.upserts.values()),
            *((row.endpoint, row.due_at) for row in saved.reschedules.values()),
            *((endpoint, now) for endpoint in saved.unblocked_endpoints | saved.unordered_endpoints),
        ]
