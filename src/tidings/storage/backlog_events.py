"""The `backlog_events` table of compressed events. Several `backlog` rows of one partition share each event.

Only the sender that owns a partition adds references, inside its checkpoint transaction. So only that
transaction can safely delete an unreferenced event. Other transactions add the event's key to
`backlog_cleanup_queue`. Data erasure can delete events directly, because no reference to an erased event is
ever added.
"""

from collections.abc import Collection, Mapping
from compression import zstd
from typing import NamedTuple

import msgspec

from tidings.core.events import Event
from tidings.storage.bulk import BulkInsert
from tidings.storage.pool import Connection, Db

MAX_PAGE_BYTES = 8 * 1024 * 1024  # limits the total decompressed size of the events in one query result

type EventKey = tuple[str, int]  # the event id and the partition

# An SQL condition on the `backlog_events` row that has the alias `e`.
IS_UNREFERENCED = "not exists (select from backlog b where b.event_id = e.id and b.partition = e.partition)"

_compressor = zstd.ZstdCompressor(level=1)
_encode = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(Event).decode
_insert = BulkInsert("backlog_events", "id uuid, partition int, event bytea, event_size int")


class CompressedEvent(NamedTuple):
    data: bytes
    size: int  # in bytes, after decompression


def compress_event(event: Event) -> CompressedEvent:
    encoded = _encode(event)
    return CompressedEvent(_compressor.compress(encoded, zstd.ZstdCompressor.FLUSH_FRAME), len(encoded))


def decompress_event(data: bytes) -> Event:
    return _decode_event(zstd.decompress(data))


async def insert_events(tx: Connection, events: Mapping[EventKey, CompressedEvent]) -> None:
    """Insert `events`, skipping each one that is already stored."""
    await _insert(tx, [(*key, *event) for key, event in events.items()])


async def delete_unreferenced(db: Db, keys: Collection[EventKey]) -> None:
    """Delete each event in `keys` that no `backlog` row refers to. Skips locked events."""
    if keys:
        await db.execute(
            f"""
            with locked as materialized (
                select e.id, e.partition from unnest($1::text[]::uuid[], $2::int[]) k (id, partition)
                join backlog_events e using (id, partition)
                where {IS_UNREFERENCED} for update of e skip locked
            )
            delete from backlog_events where (id, partition) in (select * from locked)
            """,
            *zip(*keys, strict=True),
        )


async def enqueue_cleanup(tx: Connection, keys: Collection[EventKey]) -> None:
    await tx.executemany("insert into backlog_cleanup_queue (event_id, partition) values ($1, $2)", keys)


async def pop_cleanup_queue(tx: Connection, partitions: Collection[int]) -> set[EventKey]:
    query = "delete from backlog_cleanup_queue where partition = any($1::int[]) returning event_id, partition"
    return {(event_id, partition) for event_id, partition in await tx.fetch(query, list(partitions))}


async def fetch_unreferenced(db: Db, after: EventKey) -> dict[EventKey, Event]:
    """Return a page of unreferenced events in key order. The page starts after the key `after`."""
    rows = await db.fetch(
        f"""
        select id, partition, event from (
            select *, sum(event_size) over (order by id, partition) as total_size from (
                select * from backlog_events e where (id, partition) > ($1, $2) and {IS_UNREFERENCED}
                order by id, partition limit 1000
            ) page
        ) sized where total_size <= $3 order by id, partition
        """,
        *after,
        MAX_PAGE_BYTES,
    )
    return {(id_, partition): decompress_event(data) for id_, partition, data in rows}
