"""Reads `backlog` rows as deliveries. A row's event is stored either inline or in `backlog_events`."""

from typing import NamedTuple

import msgspec

from tidings.core.events import Delivery, Event
from tidings.storage import backlog_events
from tidings.storage.backlog_events import MAX_PAGE_BYTES
from tidings.storage.pool import Db

_decode_delivery = msgspec.json.Decoder(Delivery).decode


class Page(NamedTuple):
    deliveries: list[tuple[Delivery, int]]  # (delivery, attempt count) pairs
    truncated_endpoints: set[str]  # endpoints with rows that were omitted because of MAX_PAGE_BYTES
    due_times: list[int]  # parallel to `deliveries`


async def fetch_deliveries(db: Db, query: str, *arguments: object) -> Page:
    """Decode the rows that `query` selects, up to a total decompressed event size of MAX_PAGE_BYTES."""
    rows = await db.fetch(
        f"""
        select endpoint::text, id::text, generation, run, attempts, due_at, expires_at, trigger, issued_at,
            event_id::text, case when fits then delivery end, case when fits then coalesce(
                event,
                (select event from backlog_events e where e.id = b.event_id and e.partition = b.partition)
            ) end
        from (
            select *, {MAX_PAGE_BYTES} >= sum(coalesce(event_size, octet_length(delivery)))
                over (rows unbounded preceding) as fits
            from ({query}) page
        ) b
        """,
        *arguments,
    )
    page = Page([], set(), [])
    shared_events: dict[str, Event] = {}
    for (
        endpoint,
        id_,
        generation,
        run,
        attempts,
        due_at,
        expires_at,
        trigger,
        issued_at,
        event_id,
        delivery_json,
        compressed_event,
    ) in rows:
        if delivery_json:  # the row was stored by version 0.1.0
            stored = _decode_delivery(delivery_json)
            event = stored.event
            if trigger is None:
                trigger, issued_at = stored.trigger, stored.issued_at
        elif compressed_event is None:
            page.truncated_endpoints.add(endpoint)
            continue
        elif event_id in shared_events:
            event = shared_events[event_id]
        else:
            event = backlog_events.decompress_event(compressed_event)
            if event_id:
                shared_events[event_id] = event
        delivery = Delivery(
            id=id_,
            endpoint=endpoint,
            generation=generation,
            expires_at=expires_at,
            event=event,
            trigger=trigger,
            run=run,
            issued_at=issued_at,
        )
        page.deliveries.append((delivery, attempts))
        page.due_times.append(due_at)
    return page
