"""The `backlog` rows of ordered endpoints, which are grouped by `order_key` and sorted by `sequence`.

The first row of each key is its head, and the other rows are blocked. Only the partition's owner chooses
heads, inside its checkpoint transaction. Other transactions add the keys that they change to
`backlog_changed_keys`.

Heads are used only to find the keys that are due. The delivery order comes from `fetch_key_rows`, which sorts
by `sequence` and does not depend on which row is the head.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

import asyncpg

from tidings.core.config import Config
from tidings.storage.backlog_pages import Page, fetch_deliveries
from tidings.storage.backlog_queues import BLOCKED_OFFSET, HEAD_OFFSET, HEAD_QUEUES, QUEUE_COUNT
from tidings.storage.pool import Connection, Db

CONVERSION_PAGE_SIZE = 5000

type EndpointOrderKey = tuple[str, int]  # the endpoint's internal id, and `order_key`

_FIRST_ROW = """lateral (
    select id, sequence, queue from backlog where endpoint = k.endpoint and order_key = k.order_key
    order by sequence limit 1
)"""


class OrderedRow(Protocol):
    @property
    def endpoint(self) -> str: ...
    @property
    def id(self) -> str: ...
    @property
    def order_key(self) -> int | None: ...
    @property
    def sequence(self) -> int | None: ...


class Conversion(NamedTuple):
    """The `order_key` and `sequence` to assign to a row that was stored while its endpoint was unordered."""

    endpoint: str
    id: str
    order_key: int
    sequence: int


async def choose_heads(tx: Connection, rows: Iterable[OrderedRow]) -> set[str]:
    """Return the ids of the `rows` that will become heads, and mark the heads that they replace as blocked.

    Call this function before `rows` are added to their keys. Rows with no `order_key` are ignored.
    """
    first_rows: dict[EndpointOrderKey, tuple[int, str]] = {}
    for row in rows:
        if row.order_key is not None:
            key, position = (row.endpoint, row.order_key), (row.sequence or 0, row.id)
            first_rows[key] = min(first_rows.get(key, position), position)
    if not first_rows:
        return set()
    heads = await tx.fetch(
        f"""
        with heads as (
            select k.endpoint, k.id, f.id as replaced_id
            from unnest($1::text[]::uuid[], $2::bigint[], $3::bigint[], $4::text[])
                k (endpoint, order_key, sequence, id)
            left join {_FIRST_ROW} f on true where f.id is null or k.sequence < f.sequence
        ), blocked as (
            update backlog b set queue = b.queue % {QUEUE_COUNT} + {BLOCKED_OFFSET}
            from heads h where b.endpoint = h.endpoint and b.id = h.replaced_id
        )
        select id from heads
        """,
        *zip(*((*key, *position) for key, position in first_rows.items()), strict=True),
    )
    return {row[0] for row in heads}


async def unblock_first_rows(tx: Connection, keys: Collection[EndpointOrderKey]) -> None:
    """Make the first row of each key in `keys` a head."""
    if keys:
        # `materialized` finds each first row once. Without it, statistics from a nearly empty table make the
        # planner repeat that search for every row of the endpoint.
        await tx.execute(
            f"""
            with first_rows as materialized (
                select k.endpoint, f.id
                from unnest($1::text[]::uuid[], $2::bigint[]) k (endpoint, order_key), {_FIRST_ROW} f
                where f.queue >= {BLOCKED_OFFSET}
            )
            update backlog b set queue = b.queue % {QUEUE_COUNT} + {HEAD_OFFSET}
            from first_rows f where b.endpoint = f.endpoint and b.id = f.id
            """,
            *zip(*keys, strict=True),
        )


async def enqueue_changed_keys(db: Db, row_ids: Collection[tuple[str, str]]) -> None:
    """Add the keys of `row_ids` to `backlog_changed_keys`, so that the partition's owner updates their heads.

    Each row id is (endpoint, delivery id). Call this before deleting the rows, in the same transaction.
    """
    if row_ids:
        await db.execute(
            """
            insert into backlog_changed_keys select distinct endpoint, order_key, partition
            from unnest($1::text[]::uuid[], $2::text[]::uuid[]) r (endpoint, id)
            join backlog using (endpoint, id) where order_key is not null
            """,
            *zip(*row_ids, strict=True),
        )


async def pop_changed_keys(tx: Connection, partitions: Collection[int]) -> set[EndpointOrderKey]:
    query = """delete from backlog_changed_keys where partition = any($1::int[])
        returning endpoint::text, order_key"""
    return {(endpoint, order_key) for endpoint, order_key in await tx.fetch(query, list(partitions))}


async def fetch_due_keys(
    db: Db, limits: Mapping[str, int], now: int, excluded_keys: Collection[int], excluded_ids: Collection[str]
) -> list[EndpointOrderKey]:
    """Return up to `limits[endpoint]` keys per endpoint whose head is due.

    A key is omitted if it is in `excluded_keys`, or if its head is in `excluded_ids`.
    """
    queues = " union all ".join(
        f"""(select order_key from backlog
            where endpoint = w.endpoint and queue = {queue} and due_at <= $3
                and order_key not in (select unnest($4::bigint[]))
                and id not in (select unnest($5::text[]::uuid[]))
            order by due_at limit w.key_limit)"""
        for queue in HEAD_QUEUES
    )
    query = f"""select w.endpoint::text, b.order_key
        from unnest($1::text[]::uuid[], $2::int[]) w (endpoint, key_limit),
        lateral ({queues} limit w.key_limit) b limit $6"""
    rows = await db.fetch(
        query,
        list(limits),
        list(limits.values()),
        now,
        list(excluded_keys),
        list(excluded_ids),
        sum(limits.values()),
    )
    return [(endpoint, order_key) for endpoint, order_key in rows]


async def fetch_key_rows(db: Db, ranges: Collection[tuple[str, int, int, int]]) -> Page:
    """Return the rows in `ranges`, whether or not they are due.

    Each range is (endpoint, `order_key`, first sequence number, row limit).
    """
    query = """
        select b.* from unnest($1::text[]::uuid[], $2::bigint[], $3::bigint[], $4::int[])
            k (endpoint, order_key, sequence, row_limit),
        lateral (
            select * from backlog
            where endpoint = k.endpoint and order_key = k.order_key and sequence >= k.sequence
            order by sequence limit k.row_limit
        ) b limit $5
    """
    return await fetch_deliveries(db, query, *zip(*ranges, strict=True), sum(item[3] for item in ranges))


async def filter_nonempty_endpoints(db: Db, endpoints: Collection[str]) -> set[str]:
    query = """select e::text from unnest($1::text[]::uuid[]) e,
        lateral (select from backlog where endpoint = e order by queue limit 1) b"""
    return {row[0] for row in await db.fetch(query, list(endpoints))}


async def fetch_unordered_rows(db: Db, endpoint: str) -> Page:
    query = f"""select * from backlog where endpoint = $1 and queue < {HEAD_OFFSET}
        order by queue, due_at limit {CONVERSION_PAGE_SIZE}"""
    return await fetch_deliveries(db, query, endpoint)


async def has_ordered_rows(db: Db, endpoint: str) -> bool:
    query = "select max(queue) from backlog where endpoint = $1"
    return bool((await db.fetchval(query, endpoint) or 0) >= HEAD_OFFSET)


async def convert_to_ordered(tx: Connection, conversions: Collection[Conversion]) -> None:
    if not conversions:
        return
    head_ids = await choose_heads(tx, conversions)
    await tx.execute(
        f"""
        update backlog b set order_key = c.order_key, sequence = c.sequence, queue = b.queue + c.queue_offset
        from unnest($1::text[]::uuid[], $2::text[]::uuid[], $3::bigint[], $4::bigint[], $5::int[])
            c (endpoint, id, order_key, sequence, queue_offset)
        where b.endpoint = c.endpoint and b.id = c.id and b.queue < {HEAD_OFFSET}
        """,
        *zip(*conversions, strict=True),
        [HEAD_OFFSET if row.id in head_ids else BLOCKED_OFFSET for row in conversions],
    )
    # A row that was chosen as a head may have been deleted since it was read.
    await unblock_first_rows(tx, {(row.endpoint, row.order_key) for row in conversions})


async def convert_to_unordered(tx: Connection, endpoint: str) -> None:
    """Convert one page of rows. Heads are converted last, so that no blocked row is left without a head."""
    await tx.execute(
        f"""
        update backlog set order_key = null, sequence = null, queue = queue % {QUEUE_COUNT}
        where endpoint = $1 and id = any(array(
            select id from backlog where endpoint = $1 and queue >= {HEAD_OFFSET}
            order by queue desc limit {CONVERSION_PAGE_SIZE}
        ))
        """,
        endpoint,
    )


async def find_blockers(db: Db, deliveries: Iterable[asyncpg.Record], config: Config) -> dict[str, str]:
    """Map the id of each blocked delivery to the id of its key's first pending delivery.

    `deliveries` are rows of the `deliveries` table.
    """
    row_ids = [
        (row["endpoint"], row["id"])
        for row in deliveries
        if (endpoint := config.endpoints.get(row["endpoint"])) and endpoint.options.ordered
    ]
    if not row_ids:
        return {}
    rows = await db.fetch(
        f"""
        select k.id::text, f.id::text from unnest($1::text[]::uuid[], $2::text[]::uuid[]) r (endpoint, id)
        join backlog k using (endpoint, id), {_FIRST_ROW} f where f.sequence < k.sequence
        """,
        *zip(*row_ids, strict=True),
    )
    return {row[0]: row[1] for row in rows}


async def get_stored_run(db: Db, endpoint: str, delivery_id: str) -> int | None:
    """Return the `run` of the delivery's row, or None if the delivery has no row."""
    query = "select run from backlog where endpoint = $1 and id = $2"
    run: int | None = await db.fetchval(query, endpoint, delivery_id)
    return run
