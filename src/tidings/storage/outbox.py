"""The transactional outbox. The housekeeper relays its rows to Kafka, at least once and in order."""

from collections import defaultdict
from collections.abc import Iterable

import asyncpg
import msgspec

from tidings.core.aggregation import aggregate_items
from tidings.core.events import Delivery, Event
from tidings.core.kind import Publication
from tidings.storage.pool import Connection, Db, query_has_rows

_RELAY_LOCK = 0x71D1_0002


async def add_rows(tx: Connection, rows: Iterable[tuple[str, str, bytes]]) -> None:
    """Insert `rows`. Each row is a tuple of (topic name without the prefix, partition key, record value)."""
    await tx.executemany("insert into outbox (topic, key, value) values ($1, $2, $3)", rows)


async def add_records(tx: Connection, publications: Iterable[Publication]) -> None:
    """Insert records for the input topics. The sequencer deduplicates by record id, so ids must be unique."""
    await add_rows(tx, [(topic, "", value) for topic, value in publications])


async def add_event(tx: Connection, event: Event) -> None:
    await add_rows(tx, [("events", event.owner, msgspec.json.encode([event]))])


async def add_deliveries(tx: Connection, deliveries: Iterable[Delivery]) -> None:
    """Insert `deliveries`. One row can hold several deliveries of an endpoint. Their order is preserved."""
    items_by_endpoint = defaultdict[str, list[bytes]](list)
    for delivery in deliveries:
        items_by_endpoint[delivery.endpoint].append(msgspec.json.encode(delivery))
    await add_rows(
        tx,
        [
            ("deliveries", endpoint, value)
            for endpoint, items in items_by_endpoint.items()
            for value in aggregate_items(items, list(map(len, items)))
        ],
    )


async def pop_rows(tx: Connection, limit: int) -> list[asyncpg.Record]:
    """Delete and return the oldest `limit` rows. Returns no rows if another session has the relay lock."""
    # The timeout releases the lock if this housekeeper is suspended or disconnected. This timeout exceeds
    # the Kafka write timeout, so that the housekeeper keeps the lock during a slow write.
    await tx.execute("set local idle_in_transaction_session_timeout = '40s'")
    rows = await tx.fetch(
        """
        delete from outbox
        where id in (select id from outbox order by id limit $1) and (select pg_try_advisory_xact_lock($2))
        returning id, topic, key, value
        """,
        limit,
        _RELAY_LOCK,
    )
    return sorted(rows, key=lambda row: row["id"])


async def wait_for_relay(db: Db) -> None:
    """Wait until the relay transaction in progress, if any, has ended."""
    await db.execute("select pg_advisory_xact_lock($1)", _RELAY_LOCK)


async def has_rows(db: Db) -> bool:
    return await query_has_rows(db, "select from outbox limit 1")


async def get_id_range(db: Db) -> tuple[int, int]:
    """Return the lowest and highest row id, or (0, 0) if the outbox is empty."""
    [row] = await db.fetch("select coalesce(min(id), 0), coalesce(max(id), 0) from outbox")
    return row[0], row[1]
