"""The tables of the message feeds. `core.message_feed` describes their contents."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tidings.core.events import Event
from tidings.core.message_feed import Segment, build_segments, get_min_position
from tidings.storage.pool import Connection, Db, Pool

PRUNE_BATCH_ROWS = 5000
# A suspended projector blocks the other projectors' appends to the same feeds for at most this long.
LOCK_HOLD_TIMEOUT = "10s"


class FeedSlice(NamedTuple):
    """Consecutive segments of one feed, and the feed's bounds in the same snapshot."""

    segments: list[Segment]
    end_position: int  # the position up to which `segments` is complete
    last_position: int
    pruned_position: int
    history_start: int  # Unix milliseconds; earlier events have expired


async def append_messages(
    tx: Connection, messages: Sequence[Event], inserted_ids: Collection[str], now_ms: int
) -> None:
    """Append each of `messages` that is not in a feed yet. Call this function last before the commit.

    `inserted_ids` are the ids of the events that `tx` inserted into history. Any other message is skipped as
    a duplicate, unless a history rebuild inserted it. Each feed's row stays locked until the commit, so
    positions are in commit order.
    """
    if existing_ids := [event.id for event in messages if event.id not in inserted_ids]:
        query = "delete from rebuilt_events where id = any($1::text[]::uuid[]) returning id"
        duplicate_ids = set(existing_ids) - {row["id"] for row in await tx.fetch(query, existing_ids)}
        messages = [event for event in messages if event.id not in duplicate_ids]
    if not messages:
        return
    # Positions increase with `now_ms`, so a restored database reuses no position that a client has read.
    await tx.execute(
        f"""
        with segments as (
            select hash_feed_key(owner) as owner_key, hash_feed_key(owner || chr(31) || type) as type_key,
                relative_position, entries
            from unnest($3::text[], $4::text[], $5::bigint[], $6::bytea[])
                s (owner, type, relative_position, entries)
        ), feeds as (
            insert into message_feeds as feed (owner_key, last_position)
            select distinct owner_key, $1::bigint + $2::bigint
            from segments order by 1
            on conflict (owner_key) do update
            set last_position = greatest(feed.last_position + $2, excluded.last_position)
            returning owner_key, last_position
        ), inserted as (
            insert into message_feed_segments
            select owner_key, type_key, last_position - $2 + relative_position, entries
            from segments join feeds using (owner_key)
        )
        select set_config('idle_in_transaction_session_timeout', '{LOCK_HOLD_TIMEOUT}', true)
        """,
        get_min_position(max(now_ms, *(event.log_append_time for event in messages))),
        len(messages),
        *zip(*build_segments(messages), strict=True),
    )


async def read_slice(db: Db, owner: str, type_: str | None, after: int, segment_count: int) -> FeedSlice:
    """Return the first `segment_count` segments with a position above `after`.

    Further segments are included if they have the same position as the last one. If `type_` is not None, only
    the segments of that type are read.
    """
    condition = "owner_key = hash_feed_key($1)"
    if type_ is not None:
        condition = "type_key = hash_feed_key($1 || chr(31) || $4)"
    rows = await db.fetch(
        f"""
        select s.*, coalesce(f.last_position, 0), coalesce(f.pruned_position, 0), history_start
        from installation
        left join message_feeds f on f.owner_key = hash_feed_key($1)
        left join (
            select position, type_key, entries from message_feed_segments where {condition} and position > $2
            order by position fetch first ($3::int) rows with ties
        ) s on true
        order by position
        """,
        owner,
        after,
        segment_count,
        *([] if type_ is None else [type_]),
    )
    segments = [Segment(*row[:3]) for row in rows if row["position"] is not None]
    last_position, pruned_position, history_start = rows[0][3:]
    end_position = last_position if len(segments) < segment_count else segments[-1].position
    return FeedSlice(segments, end_position, last_position, pruned_position, history_start)


async def find_erased_ids(db: Db, event_ids: Collection[str]) -> set[str]:
    rows = await db.fetch("select id from erased_events where id = any($1::text[]::uuid[])", list(event_ids))
    return {row["id"] for row in rows}


async def record_repairs(tx: Db, shadow_table: str, start_id: str, end_id: str) -> None:
    """Record the messages in [`start_id`, `end_id`) that a rebuild is about to add to history or remove.

    Added messages are listed in `rebuilt_events`, so that `append_messages` does not skip them as duplicates.
    Removed messages are listed in `erased_events`, so that feed reads skip them.
    """
    query = """insert into {} select id from {} e
        where id >= $1 and id < $2 and kind = 'messages'
            and not exists (select from {} other where other.id = e.id and other.id >= $1 and other.id < $2)
        on conflict do nothing"""
    await tx.execute(query.format("rebuilt_events", shadow_table, "events"), start_id, end_id)
    await tx.execute(query.format("erased_events", "events", shadow_table), start_id, end_id)


async def delete_rebuilt_events(db: Db, rebuilt_before: int) -> None:
    await db.execute("delete from rebuilt_events where rebuilt_at < $1", rebuilt_before)


async def prune_feeds(pool: Pool, history_start: int) -> None:
    """Expire the messages before `history_start`. Call this function before deleting them from history."""
    await pool.execute("update installation set history_start = $1 where history_start < $1", history_start)
    cutoff = get_min_position(history_start)
    feeds = await pool.fetch(
        """select owner_key from message_feeds f
        where (select min(position) from message_feed_segments where owner_key = f.owner_key) < $1""",
        cutoff,
    )
    # Each statement locks only one feed, so it cannot deadlock with `append_messages`.
    query = """
        with deleted as (
            delete from message_feed_segments where ctid = any(array(
                select ctid from message_feed_segments where owner_key = $1 and position < $2
                order by position limit $3
            ))
            returning position
        )
        update message_feeds
        set pruned_position = greatest(pruned_position, (select max(position) from deleted))
        where owner_key = $1 returning (select count(*) from deleted)
    """
    for [owner_key] in feeds:
        while await pool.fetchval(query, owner_key, cutoff, PRUNE_BATCH_ROWS) == PRUNE_BATCH_ROWS:
            pass
