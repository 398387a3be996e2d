"""Finds the events of a batch request from its `webhook-id`, which history does not store.

The `webhook-id` contains a prefix of the lowest event id in the batch, and a hash of all the event ids.
History stores one attempt per event, and the attempts of one batch share their endpoint, time and duration.
For each attempt of the event with the lowest id, this module collects the events whose attempts have the same
three values. If the hash of those events matches the `webhook-id`, they are the batch.
"""

from typing import NamedTuple

from tidings.core import clock
from tidings.core.events import Event
from tidings.core.ids import get_min_id, make_batch_id, parse_batch_id
from tidings.storage.history_reader import decode_event
from tidings.storage.pool import Db

# The maximum number of attempts to check for the event with the lowest id, across all endpoints.
MAX_ATTEMPTS = 50
MAX_SCANNED_DELIVERIES = 10_000  # the maximum number of deliveries to scan for each of those attempts
MAX_SENDER_CLOCK_SKEW_MS = 5 * clock.SECOND_MS  # between a sender and the Kafka brokers


class BatchEvents(NamedTuple):
    events: list[Event]
    # True if no set of events matched the hash. `events` then has only the event with the lowest id.
    is_partial: bool


async def find_batch_events(db: Db, batch_id: str, owner: str | None, limit: int) -> BatchEvents:
    """Return the latest `limit` events of the batch. If `owner` is set, other owners' events are omitted."""
    if (id_range := parse_batch_id(batch_id)) is None:
        return BatchEvents([], False)
    attempts = await db.fetch(
        """
        select d.event, d.endpoint, a.at, a.duration_ms
        from deliveries d left join endpoints e on e.internal_id = d.endpoint,
            lateral (select at, duration_ms from attempts where id = d.id offset 0) a
        where d.id between $1 and $2 order by e.options->>'batch' is null, a.at limit $3
        """,
        *id_range,
        MAX_ATTEMPTS,
    )
    event_ids, is_partial = {attempt["event"] for attempt in attempts}, bool(attempts)
    for _, endpoint, at, duration_ms in attempts:
        sent_ids = await _list_sent_events(db, endpoint, id_range[0], at, duration_ms)
        if sent_ids and make_batch_id(sent_ids) == batch_id:
            event_ids, is_partial = set(sent_ids), False
            break
    query = """select * from events where id = any($1::text[]::uuid[]) and ($2::text is null or owner = $2)
        order by id desc limit $3"""
    rows = await db.fetch(query, list(event_ids), owner, limit)
    return BatchEvents([decode_event(row) for row in rows], is_partial and bool(rows))


async def _list_sent_events(db: Db, endpoint: str, first_id: str, at: int, duration_ms: int) -> list[str]:
    rows = await db.fetch(
        """
        select event::text from (
            select id, event, at, duration_ms from deliveries
            where endpoint = any(array[$1::uuid]) and id >= $2 and id < $3 order by endpoint, id limit $4
        ) d
        where (d.at, d.duration_ms) = ($5, $6)
            or exists (select from retry_attempts where id = d.id and (at, duration_ms) = ($5, $6) offset 0)
        """,
        endpoint,
        first_id,
        get_min_id(at + MAX_SENDER_CLOCK_SKEW_MS),
        MAX_SCANNED_DELIVERIES,
        at,
        duration_ms,
    )
    return [row[0] for row in rows]
