"""SQL that finds the events of a cancellation, and loads the history of their payments."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection

from tidings.control.progress import ProgressCallback, get_fraction
from tidings.core.events import STORED_EVENT_FIELDS, Event, RecordOutcome
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.core.markers import NO_ENDPOINT, Selection
from tidings.storage.history_reader import decode_event
from tidings.storage.pool import Db

WINDOW_SIZE = 4000  # the number of rows that one query scans, whether or not they match

# Must equal the predicate of the partial index in the migration `retractions.sql`.
CAN_END_PAYMENT = (
    "kind = 'payments' and type in ('payment.completed', 'payment.refunded', 'payment.cancelled')"
)
_EVENT_COLUMNS = ", ".join(
    "case type when 'payment.cancelled' then body else '' end as body" if name == "body" else name
    for name in STORED_EVENT_FIELDS
)


async def iterate_selected_events(
    db: Db,
    selection: Selection,
    owners: Collection[str] | None,
    on_progress: ProgressCallback,
    condition: str = "true",
) -> AsyncIterator[list[Event]]:
    """Yield batches of the events that match `selection` and the SQL `condition`. Test events are omitted.

    `selection` stores its owners as hashes, so `owners` supplies them in plain text. The body is loaded only
    for `payment.cancelled` events.
    """
    cursor, end, first_timestamp = get_min_id(selection.since), get_min_id(selection.until + 1), 0
    while cursor < end:
        query = (
            f"select id from events where id > $1 and id < $2 and {condition} order by id offset $3 limit 1"
        )
        window_end = await db.fetchval(query, cursor, end, WINDOW_SIZE) or end
        rows = await db.fetch(
            f"""select {_EVENT_COLUMNS} from events where id > $1 and id <= $2 and {condition}
            and endpoint is null and ($3::text[] is null or owner = any($3)) order by id""",
            cursor,
            window_end,
            owners if owners is None else list(owners),
        )
        cursor = window_end
        first_timestamp = first_timestamp or get_id_timestamp(cursor)
        on_progress(
            "Searching events", get_fraction(first_timestamp, get_id_timestamp(cursor), selection.until)
        )
        yield [event for event in map(decode_event, rows) if selection.matches_event(event, NO_ENDPOINT)]


async def find_superseded_events(db: Db, events: Collection[Event]) -> set[str]:
    """Return the id of each of `events` that is superseded.

    An event is superseded if a later event has the same kind, owner and record id.
    """
    rows = await db.fetch(
        """
        select e.id from unnest($1::text[]::uuid[], $2::text[], $3::text[], $4::text[])
            e (id, kind, owner, record_id),
        lateral (
            select from events
            where hashtext(record_id) = hashtext(e.record_id) and record_id = e.record_id collate "C"
                and kind = e.kind and owner = e.owner and id > e.id
            limit 1
        ) later
        """,
        [event.id for event in events],
        [event.kind for event in events],
        [event.owner for event in events],
        [event.record_id for event in events],
    )
    return {row["id"] for row in rows}


async def list_payment_events(db: Db, owner: str, payment_ids: Collection[str]) -> dict[str, list[Event]]:
    """Return the events of each of `payment_ids` that has any, in version order."""
    query = "select * from events where subject = any($1) and kind = 'payments' and owner = $2"
    events = defaultdict(list)
    for row in await db.fetch(f"{query} order by subject, version", list(payment_ids), owner):
        events[row["subject"]].append(decode_event(row))
    return dict(events)


async def list_payment_outcomes(
    db: Db, owner: str, payment_ids: Collection[str]
) -> dict[str, list[RecordOutcome]]:
    """Return the accepted and suppressed record outcomes of each of `payment_ids` that has any."""
    query = f"""select {", ".join(RecordOutcome.__struct_fields__)} from record_outcomes
        where subject = any($1) and kind = 'payments' and owner = $2
            and outcome in ('accepted', 'suppressed')"""
    outcomes = defaultdict(list)
    for row in await db.fetch(query, list(payment_ids), owner):
        outcomes[row["subject"]].append(RecordOutcome(**row))
    return dict(outcomes)


async def list_suppressed_payments(db: Db, owner: str, reason: str, since: int) -> list[str]:
    """Return the ids of `owner`'s payments that had a record suppressed for `reason` at or after `since`."""
    query = """select distinct subject from record_outcomes
        where id >= $1 and kind = 'payments' and owner = $2 and reason = $3"""
    return [row[0] for row in await db.fetch(query, get_min_id(since), owner, reason)]
