"""The sequencer's tables: `stream_state` and `unique_keys`."""

from collections.abc import Collection, Iterable, Mapping

import asyncpg

from tidings.core.ids import get_min_id
from tidings.core.unique_keys import HistoryQuery
from tidings.storage.bulk import BulkInsert
from tidings.storage.checkpoints import Assignment
from tidings.storage.pool import NULL_TEXT, Db, Pool, fetch_text_rows

UniqueKeyRows = Mapping[bytes, tuple[bytes, int | None]]  # name -> (value, expires_at)

save_states = BulkInsert(
    "stream_state", "name bytea, state bytea", "(name) do update set state = excluded.state"
)


def _format_hex_array(values: Iterable[bytes]) -> str:
    """Return `values` in hex as an SQL `text[]` literal. A query parameter would cost an extra round trip."""
    return "'{" + ",".join(f'"{value.hex()}"' for value in values) + "}'::text[]"


def _format_bytea_array(values: Iterable[bytes]) -> str:
    return f"array(select decode(value, 'hex') from unnest({_format_hex_array(values)}) value)"


async def load_states(
    db: Db, names: Collection[bytes], assignment: Assignment | None = None
) -> dict[bytes, bytes]:
    """Return the stored states of `names` in one round trip.

    Raises FencedError if a state is found and `assignment` no longer owns its partitions.
    """
    query = f"""select encode(name, 'hex') as name, encode(state, 'hex') as state
        from stream_state where name = any({_format_bytea_array(names)})"""
    rows = await (assignment.fetch_as_owner(db, query) if assignment else fetch_text_rows(db, query))
    return {bytes.fromhex(name): bytes.fromhex(state) for name, state in rows}


async def insert_unique_keys(
    pool: Pool, entries: UniqueKeyRows, absent_names: Collection[bytes]
) -> UniqueKeyRows:
    """Insert `entries` atomically, unless any name in `absent_names` already exists.

    `absent_names` must include the names in `entries`. Returns the existing rows whose names are in
    `absent_names`. An empty result means that `entries` were inserted.
    """
    names = sorted(entries)  # a consistent lock order prevents deadlocks between sequencers
    values = [entries[name][0] for name in names]
    expiry_times = ",".join(
        "null" if (expires_at := entries[name][1]) is None else f"{expires_at:d}" for name in names
    )
    query = f"""
        with stored as (select * from unique_keys where name = any({_format_bytea_array(absent_names)})),
        inserted as (
            insert into unique_keys select decode(name, 'hex'), decode(value, 'hex'), expires_at
            from unnest(
                {_format_hex_array(names)}, {_format_hex_array(values)}, '{{{expiry_times}}}'::bigint[]
            ) new (name, value, expires_at)
            where not exists (select from stored)
        )
        -- The checkpoint that depends on these rows flushes them to disk, so this commit need not.
        select encode(name, 'hex'), encode(value, 'hex'), expires_at
        from set_config('synchronous_commit', 'off', true) left join stored on true
    """
    while True:
        try:
            rows = await fetch_text_rows(pool, query)
        except asyncpg.UniqueViolationError:
            continue  # another sequencer inserted one of `names` concurrently; the retry returns its row
        return {
            bytes.fromhex(name): (bytes.fromhex(value), None if expires_at == NULL_TEXT else int(expires_at))
            for name, value, expires_at in rows
            if name != NULL_TEXT
        }


async def extend_unique_keys(db: Db, expiry_times: Mapping[bytes, int]) -> None:
    """Extend each key's expiry to its time in `expiry_times`. Locks rows in name order to avoid deadlocks."""
    await db.execute(
        """
        with locked as (select name from unique_keys where name = any($1::bytea[]) order by name for update)
        update unique_keys set expires_at = greatest(unique_keys.expires_at, new.expires_at)
        from locked join unnest($1::bytea[], $2::bigint[]) new (name, expires_at) using (name)
        where unique_keys.name = locked.name
        """,
        list(expiry_times),
        list(expiry_times.values()),
    )


async def has_accepted_record(db: Db, query: HistoryQuery) -> bool:
    condition = "kind = $1 and owner = $2 and subject = any($3) and id >= $4 and id < $5"
    return bool(
        await db.fetchval(
            f"""
            select exists (select from events where {condition})
                or exists (select from record_outcomes where {condition} and outcome = 'accepted')
            """,
            query.kind,
            query.owner,
            list(query.subjects),
            get_min_id(query.after + 1),
            get_min_id(query.before),
        )
    )


async def delete_expired_unique_keys(db: Db, limit: int) -> int:
    """Delete up to `limit` expired keys and return the count.

    Expiry is relative to the sequencer's watermark, so no key expires while the sequencer is stopped.
    """
    rows = await db.fetch(
        """
        with locked as materialized (
            select name from unique_keys
            where expires_at < (select min(coalesce(watermark, 0)) from checkpoints where stage = 'sequencer')
            limit $1 for update skip locked
        )
        delete from unique_keys where name in (select * from locked) returning 1
        """,
        limit,
    )
    return len(rows)
