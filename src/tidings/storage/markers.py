"""The `markers`, `marker_recovery` and `erasure_jobs` tables. A marker records a cancellation or erasure."""

from collections.abc import Collection

import msgspec

from tidings.core.markers import Marker
from tidings.storage import outbox
from tidings.storage.pool import Connection, Db

decode_marker = msgspec.json.Decoder(Marker).decode


async def insert_marker(tx: Connection, marker: Marker) -> bool:
    """Store `marker`. Return True if it is new, or if it marks a stored cancellation as withdrawn."""
    rows = await tx.fetch(
        """
        insert into markers (id, marker) values ($1, $2)
        on conflict (id) do update set marker = excluded.marker
        where $3 and decode_marker(markers.marker) ->> 'kind' = 'cancel'
            and not decode_marker(markers.marker) ? 'withdrawnAt'
        returning 1
        """,
        marker.id,
        msgspec.json.encode(marker),
        marker.withdrawn_at is not None,
    )
    return bool(rows)


async def publish_marker(tx: Connection, marker: Marker) -> None:
    """Add `marker` to the outbox, for the `markers` topic."""
    await outbox.add_rows(tx, [("markers", marker.id, msgspec.json.encode(marker))])


async def insert_and_publish_marker(tx: Connection, marker: Marker) -> None:
    await insert_marker(tx, marker)
    await publish_marker(tx, marker)


async def find_unstored_markers(db: Db, candidates: Collection[Marker]) -> list[Marker]:
    """Return the `candidates` that are not stored, or that have `withdrawn_at` but are stored without it."""
    query = "select id, marker from markers where id = any($1::text[]::uuid[])"
    rows = await db.fetch(query, [marker.id for marker in candidates])
    stored = {row["id"]: row["marker"] for row in rows}
    return [
        marker
        for marker in candidates
        if marker.id not in stored
        or (marker.withdrawn_at is not None and decode_marker(stored[marker.id]).withdrawn_at is None)
    ]


async def get_recovery_checkpoint(db: Db) -> int:
    """Return the timestamp before which all records of the `markers` topic have been copied to the table."""
    return int(await db.fetchval("select recovered_before from marker_recovery"))


async def advance_recovery_checkpoint(db: Db, timestamp: int) -> None:
    await db.execute(
        "update marker_recovery set recovered_before = $1 where recovered_before < $1", timestamp
    )


async def get_marker(db: Db, id_: str) -> Marker | None:
    value = await db.fetchval("select marker from markers where id = $1", id_)
    return decode_marker(value) if value else None


async def find_erasures_containing(db: Db, hash_: str) -> list[Marker]:
    """Return the erasure markers whose JSON contains `hash_`."""
    rows = await db.fetch("select marker from markers where position($1 in marker) > 0", hash_.encode())
    return [marker for row in rows if (marker := decode_marker(row["marker"])).action == "erase"]


async def list_open_cancellations(db: Db, now: int, after_id: str, limit: int) -> list[Marker]:
    """Return a page of open cancellations. An open cancellation is not withdrawn and has `until` > `now`."""
    rows = await db.fetch(
        """
        select marker from markers, decode_marker(marker) m
        where m ->> 'kind' = 'cancel' and (m -> 'until')::bigint > $1 and not m ? 'withdrawnAt' and id > $2
        order by id limit $3
        """,
        now,
        after_id,
        limit,
    )
    return [decode_marker(row["marker"]) for row in rows]


async def find_obsolete(db: Db, created_before: int, ended_before: int) -> list[str]:
    """Return the ids of the obsolete markers among those stored before `created_before`.

    A marker that stops a replay is always obsolete. A cancellation is obsolete if `until` < `ended_before`.
    """
    rows = await db.fetch(
        """
        select id from markers, decode_marker(marker) m
        where created_at < $1
            and (m ->> 'kind' = 'stop' or m ->> 'kind' = 'cancel' and (m -> 'until')::bigint < $2)
        """,
        created_before,
        ended_before,
    )
    return [row["id"] for row in rows]


async def delete_markers(db: Db, ids: Collection[str]) -> None:
    await db.execute("delete from markers where id = any($1::text[]::uuid[])", list(ids))


async def record_erasure_heartbeat(db: Db, erasures: Collection[Marker], heartbeat_at: int) -> None:
    """Create a job for each of `erasures`, or update the heartbeat of its existing job."""
    await db.execute(
        """
        insert into erasure_jobs select unnest($1::text[]::uuid[]), $2
        on conflict (marker) do update set heartbeat_at = $2
        """,
        sorted(marker.id for marker in erasures),  # a consistent lock order prevents deadlocks
        heartbeat_at,
    )


async def delete_erasure_jobs(db: Db, erasures: Collection[Marker]) -> None:
    query = "delete from erasure_jobs where marker = any($1::text[]::uuid[])"
    await db.execute(query, [marker.id for marker in erasures])


async def list_stale_erasures(db: Db, heartbeat_before: int) -> list[Marker]:
    query = "select m.marker from erasure_jobs p join markers m on m.id = p.marker where heartbeat_at < $1"
    return [decode_marker(row["marker"]) for row in await db.fetch(query, heartbeat_before)]
