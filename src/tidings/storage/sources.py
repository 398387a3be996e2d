"""The `sources` table, and each source's offsets and reported state. A source is an external Kafka topic."""

from collections.abc import Mapping

import asyncpg
import msgspec

from tidings.core.sources import Source, SourceState, TopicOffsets
from tidings.storage.pool import Connection, Db

REPORT_INTERVAL_SECONDS = 5
REPORT_TTL_MS = 60_000  # older reports are ignored, because their process has stopped reading the partition


def decode_source(row: asyncpg.Record) -> Source:
    return msgspec.convert(dict(row), Source)


async def get_source(db: Db, name: str) -> Source | None:
    row = await db.fetchrow("select * from sources where name = $1 and not deleted", name)
    return decode_source(row) if row else None


async def list_sources(db: Db) -> list[Source]:
    return [
        decode_source(row) for row in await db.fetch("select * from sources where not deleted order by name")
    ]


async def put_source(tx: Connection, source: Source, start: TopicOffsets) -> Source:
    """Create or replace `source` in a configuration transaction, and return it as stored.

    `start` applies only if the source is new or its topic has changed. Otherwise the source keeps its
    checkpoints. The `id`, `version` and `held` of `source` are ignored.
    """
    previous = await get_source(tx, source.name)
    [row] = await tx.fetch(
        """
        insert into sources as stored (name, topic, kind, start, tombstones, filter, record)
        values ($1, $2, $3, $4, $5, $6, $7)
        on conflict (name) do update
        set topic = $2, kind = $3, start = $4, tombstones = $5, filter = $6, record = $7,
            held = false, deleted = false,
            id = case when stored.deleted or stored.topic <> $2 then excluded.id else stored.id end,
            version = stored.version + (
                (stored.topic, stored.kind, stored.start, stored.tombstones, stored.filter, stored.record,
                    stored.deleted)
                is distinct from ($2, $3, $4, $5, $6, $7, false)
            )::int
        returning *
        """,
        source.name,
        source.topic,
        source.kind,
        source.start,
        source.tombstones,
        source.filter,
        source.record,
    )
    stored = decode_source(row)
    if previous is None or previous.id != stored.id:
        await set_offsets(tx, stored, start)
    return stored


async def set_offsets(tx: Connection, source: Source, start: TopicOffsets) -> None:
    """Replace the checkpoints of `source`. A process that is reading the source restarts at `start`."""
    query = "delete from source_checkpoints where stage = $1 returning reset_count"
    reset_count = max((row["reset_count"] + 1 for row in await tx.fetch(query, source.id)), default=0)
    await tx.execute(
        """
        insert into source_checkpoints
            (stage, topic, cluster_id, topic_id, reset_count, partition, next_offset)
        select $1, $2, $3, $4, $5, * from unnest($6::int[], $7::bigint[])
        """,
        source.id,
        source.topic,
        start.cluster_id,
        start.topic_id,
        reset_count,
        list(start.offsets),
        list(start.offsets.values()),
    )


async def delete_source(tx: Connection, name: str) -> bool:
    """Delete the source `name` and its checkpoints. Return False if there is no such source."""
    query = "update sources set deleted = true where name = $1 and not deleted returning 1"
    return bool(await tx.fetchval(query, name))


async def get_offsets(db: Db, source: Source) -> dict[int, int]:
    """Return the committed offset of each partition of `source` that has a checkpoint."""
    rows = await db.fetch("select partition, next_offset from source_checkpoints where stage = $1", source.id)
    return {row["partition"]: row["next_offset"] for row in rows}


async def save_report(db: Db, source: Source, lags: Mapping[int, int | None], error: str | None) -> None:
    """Store `error` and the lag of each partition in `lags`. A lag of None keeps the stored lag."""
    await db.execute(
        """
        insert into source_reports as stored (source_id, error, reported_at, partition, lag)
        select id, $2, now_ms(), report.*
        from sources, unnest($3::int[], $4::bigint[]) report (partition, lag)
        where id = $1 and not deleted order by report.partition for share of sources
        on conflict (source_id, partition) do update
        set error = $2, reported_at = excluded.reported_at, lag = coalesce(excluded.lag, stored.lag)
        """,
        source.id,
        error,
        list(lags),
        list(lags.values()),
    )


async def get_source_states(db: Db) -> dict[str, SourceState]:
    """Return each source's state, by name."""
    rows = await db.fetch(
        """
        select name, lag, error, reported_at, expired_count from sources,
        lateral (
            select sum(lag)::bigint as lag, min(error) as error, max(reported_at) as reported_at
            from source_reports where source_id = id and reported_at > now_ms() - $1
        ) reports,
        lateral (
            select coalesce(sum(expired_count), 0)::bigint as expired_count
            from source_checkpoints where stage = id
        ) checkpoints
        where not deleted order by name
        """,
        REPORT_TTL_MS,
    )
    return {row["name"]: msgspec.convert(dict(row), SourceState) for row in rows}
