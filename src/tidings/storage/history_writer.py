"""Writes the history tables, and creates and drops their partitions."""

from collections.abc import Collection, Iterable
from math import ceil

from msgspec.structs import astuple

from tidings.core import clock
from tidings.core.events import STORED_EVENT_FIELDS, Event
from tidings.core.ids import get_delivery_id_range, get_min_id
from tidings.core.marker_index import Markers
from tidings.core.projection import DeliveryRow, HistoryBatch
from tidings.storage import runs
from tidings.storage.batch_responses import clear_response_bodies
from tidings.storage.bulk import BulkInsert
from tidings.storage.event_bodies import encode_body
from tidings.storage.pool import Connection, Db, Pool, transaction

TABLES = ("events", "record_outcomes", "deliveries", "retry_attempts")
# The approximate number of partitions per table. A query, a dump or a restore locks every partition and its
# indexes. The locks for a few hundred partitions overflow PostgreSQL's default lock table.
TARGET_PARTITION_COUNT = 90
DELETE_BATCH_ROWS = 5000
_PARTITIONS_LOCK = 0x71D1_0003
_WRITERS_LOCK = 0x71D1_0004

_BODY_INDEX = STORED_EVENT_FIELDS.index("body")
_EVENT_COLUMN_COUNT = len(STORED_EVENT_FIELDS)


def _encode_event(event: Event) -> list[object]:
    row = list(astuple(event)[:_EVENT_COLUMN_COUNT])
    row[_BODY_INDEX] = encode_body(bytes(event.body))
    return row


class HistoryWriter:
    """Writes the history tables. If `prefix` is set, writes the shadow tables of a rebuild instead."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self._events = BulkInsert(
            f"{prefix}events",
            """id uuid, kind text, owner text, type text, log_append_time bigint, created_at bigint,
            body bytea, webhook_id text, policy text, subject text, version bigint, actor text,
            scheduled boolean, is_operational boolean, endpoint uuid, record_id text, record_origin text""",
        )
        self._record_outcomes = BulkInsert(
            f"{prefix}record_outcomes",
            """id uuid, kind text, record_origin text, outcome text, reason text, message text, owner text,
            subject text, record_id text, source_position text""",
        )
        self._deliveries = BulkInsert(
            f"{prefix}deliveries as stored",
            """id uuid, event uuid, endpoint uuid, rank bigint, state text, reason text, run int,
            next_at bigint, at bigint, trigger text, status int, duration_ms int, peer text, format text""",
            """(id) do update set {every_column}
            where (excluded.rank, coalesce(excluded.next_at, 0), coalesce(excluded.reason, '') collate "C")
                > (stored.rank, coalesce(stored.next_at, 0), coalesce(stored.reason, ''))""",
        )
        self._attempts = BulkInsert(
            f"{prefix}retry_attempts",
            """id uuid, run int, number int, at bigint, failed_endpoint uuid, trigger text, status int,
            error text, duration_ms int, peer text, format text, response_body text,
            is_exempt_host boolean, response_batch_id text""",
        )

    async def write_batch(self, tx: Connection, history: HistoryBatch, markers: Markers) -> set[str]:
        """Apply the erasures in `markers` and `history`, and write the remaining rows of `history`.

        All rows except retry attempts are written in id order, to match the index. The table partitions must
        already exist. Returns the ids of the events that were not stored before.
        """
        await tx.execute("select pg_advisory_xact_lock_shared($1)", _WRITERS_LOCK)
        history.drop_erased(markers)
        await self.erase_events(tx, history.erased_event_ids)
        # Matching `markers` needs the event, but a delivery row has only its id. So query `erased_events`.
        if old_event_ids := {
            row.event for row in history.deliveries.values() if row.event < markers.erased_id_bound
        }:
            query = "select id from erased_events where id = any($1::text[]::uuid[])"
            history.drop_event_deliveries({row["id"] for row in await tx.fetch(query, list(old_event_ids))})
        inserted_ids = await self._events.copy_or_insert(
            tx, [_encode_event(history.events[id_]) for id_ in sorted(history.events)]
        )
        await self._record_outcomes(
            tx, [astuple(history.record_outcomes[id_]) for id_ in sorted(history.record_outcomes)]
        )
        new_rows: list[DeliveryRow] = []
        upsert_rows: list[DeliveryRow] = []
        for id_ in sorted(history.deliveries):
            row = history.deliveries[id_]
            is_new = row.state != "pending" and id_ in history.first_run_delivery_ids
            (new_rows if is_new else upsert_rows).append(row)
        await self._deliveries.copy_or_insert(tx, new_rows)
        await self._deliveries(tx, upsert_rows)
        await self._attempts(tx, history.attempts)
        batch_ids = {row[-1] for row in history.attempts if row[-1]}
        await clear_response_bodies(tx, f"{self.prefix}retry_attempts", history.erased_batches, batch_ids)
        if not self.prefix:  # `runs` has no shadow table, so a rebuild does not write it
            await runs.record_results(tx, history.run_updates)
        return set(inserted_ids)

    async def erase_events(self, tx: Db, event_ids: Collection[str]) -> None:
        """Delete the events with their deliveries and attempts, and add `event_ids` to `erased_events`."""
        if not (ids := sorted(event_ids)):
            return
        batch_rows = await tx.fetch(
            f"""
            with inserted_ids as (
                insert into erased_events select unnest($1::text[]::uuid[]) on conflict do nothing
            ), erased_deliveries as (
                select array(
                    select d.id
                    from unnest($1::text[]::uuid[], $2::text[]::uuid[], $3::text[]::uuid[]) e (id, low, high),
                    lateral (
                        select id from {self.prefix}deliveries
                        where id between e.low and e.high and event = e.id offset 0
                    ) d
                ) as ids
            ), deleted_attempts as (
                delete from {self.prefix}retry_attempts
                where id = any((select ids from erased_deliveries)::uuid[]) returning id, response_batch_id
            ), deleted_deliveries as (
                delete from {self.prefix}deliveries
                where id = any((select ids from erased_deliveries)::uuid[])
            ), deleted_events as (
                delete from {self.prefix}events where id = any($1::text[]::uuid[])
            )
            select response_batch_id, id from deleted_attempts where response_batch_id is not null
            """,
            ids,
            *zip(*map(get_delivery_id_range, ids), strict=True),
        )
        await clear_response_bodies(
            tx, f"{self.prefix}retry_attempts", {row[0]: row[1] for row in batch_rows}
        )


LIVE_WRITER = HistoryWriter()


async def acquire_exclusive_write_lock(tx: Db) -> None:
    """Wait for running history writes, and block new ones until `tx` ends."""
    await tx.execute("select pg_advisory_xact_lock($1)", _WRITERS_LOCK)


async def lock_partition_layout(tx: Db) -> None:
    """Block every other creation, replacement or removal of a partition until `tx` ends."""
    await tx.execute("select pg_advisory_xact_lock($1)", _PARTITIONS_LOCK)


async def list_partitions(db: Db) -> dict[str, range]:
    """Map partition names to their days. A name is `<table>_<day>` or `<table>_<first day>_<last day>`."""
    query = "select inhrelid::regclass::text from pg_inherits where inhparent::regclass::text = any($1)"
    partitions = {}
    for [name] in await db.fetch(query, TABLES):
        bounds = [int(part) for part in name.split("_") if part.isdigit()]
        partitions[name] = range(bounds[0], bounds[-1] + 1)
    return partitions


async def list_partitioned_days(db: Db) -> set[int]:
    """Return the days that have a table partition. Days are counted from the Unix epoch."""
    return {day for day_range in set((await list_partitions(db)).values()) for day in day_range}


def plan_partitions(
    required_days: Iterable[int], existing_days: set[int], retention_days: int
) -> list[range]:
    """Return the day ranges of the partitions to create, so that each of `required_days` has a partition.

    The ranges are sized so that `retention_days` spans about TARGET_PARTITION_COUNT partitions.
    """
    days_per_partition = ceil(retention_days / TARGET_PARTITION_COUNT)
    covered_days, planned = set(existing_days), []
    for day in sorted(required_days):
        if day not in covered_days:
            aligned_start = day - day % days_per_partition
            start, end = day, day + 1
            while start > aligned_start and start - 1 not in covered_days:
                start -= 1
            while end < aligned_start + days_per_partition and end not in covered_days:
                end += 1
            planned.append(range(start, end))
            covered_days.update(planned[-1])
    return planned


async def create_partitions(
    pool: Pool, days: Iterable[int], retention_days: int = TARGET_PARTITION_COUNT
) -> None:
    required_days = set(days)
    async with transaction(pool) as tx:
        await lock_partition_layout(tx)
        partitions = await list_partitions(tx)
        for table in TABLES:
            existing_days = {
                day for name, day_range in partitions.items() if name.startswith(table) for day in day_range
            }
            for day_range in plan_partitions(required_days, existing_days, retention_days):
                name = f"{table}_{day_range[0]}" + (f"_{day_range[-1]}" if len(day_range) > 1 else "")
                start = get_min_id(day_range.start * clock.DAY_MS)
                end = get_min_id(day_range.stop * clock.DAY_MS)
                # `attach partition`, unlike `create table ... partition of`, blocks no reader or writer.
                await tx.execute(
                    f"""create table {name} (like {table} including all);
                    alter table {table} attach partition {name} for values from ('{start}') to ('{end}')"""
                )


async def drop_history_before(pool: Pool, first_retained_day: int) -> bool:
    """Remove the history before `first_retained_day`, by dropping whole partitions where possible.

    Returns True if a partition was dropped or a history row was deleted. Raises `LockNotAvailableError`
    instead of blocking all other queries behind a long-running reader.
    """
    partitions = await list_partitions(pool)
    first_retained_id = get_min_id(first_retained_day * clock.DAY_MS)
    expired_end_days = sorted(
        {day_range.stop for day_range in partitions.values() if day_range.stop <= first_retained_day}
    )
    for end_day in expired_end_days:
        async with transaction(pool) as tx:
            await lock_partition_layout(tx)
            # Delete the references first, because DROP TABLE blocks all history queries until the commit.
            await _delete_references(tx, get_min_id(end_day * clock.DAY_MS))
            await tx.execute("set local lock_timeout = '500ms'")
            names = [name for name, day_range in partitions.items() if day_range.stop == end_day]
            await tx.execute(f"drop table if exists {', '.join(names)}")
    deleted_count = 0
    spanning_partitions = [
        name
        for name, day_range in partitions.items()
        if day_range.start < first_retained_day < day_range.stop
    ]
    for name in spanning_partitions:
        query = f"""delete from {name}
            where ctid = any(array(select ctid from {name} where id < $1 order by id limit $2))"""
        while row_count := int((await pool.execute(query, first_retained_id, DELETE_BATCH_ROWS)).split()[-1]):
            deleted_count += row_count
    if spanning_partitions:
        await _delete_references(pool, first_retained_id)
    return bool(expired_end_days or deleted_count)


async def _delete_references(db: Db, before_id: str) -> None:
    """Delete the rows of other tables that refer to history ids below `before_id`."""
    await db.execute("delete from runs where delivery < $1", before_id)
    await db.execute("delete from erased_events where id < $1", before_id)
    await db.execute("delete from erased_batches where delivery < $1", before_id)
