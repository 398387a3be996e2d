"""Stores the Kafka partition count and any unfinished increase of that count (a "growth")."""

from contextvars import ContextVar

from tidings.core.errors import FencedError
from tidings.core.partition_growth import PartitionCounts
from tidings.storage.pool import Connection, Db

# The partition count that this worker uses for routing, or None in a CLI command. Every `ConfigCache`
# compares this value with the stored count before renewing its lease.
worker_partition_count: ContextVar[int | None] = ContextVar("worker_partition_count", default=None)

_GROWTH_LOCK = 0x71D1_0010


async def get_counts(db: Db) -> PartitionCounts:
    query = "select partition_count, target_count from installation left join partition_growth on true"
    [row] = await db.fetch(query)
    return PartitionCounts(*row)


async def verify_count(db: Db, partition_count: int) -> None:
    """Raise FencedError if a growth is unfinished, or if the stored count is not `partition_count`."""
    counts = await get_counts(db)
    if counts.target:
        raise FencedError(counts.describe_growth())
    if counts.current != partition_count:
        raise FencedError(f"The partition count has changed from {partition_count} to {counts.current}.")


async def acquire_growth_lock(tx: Connection) -> None:
    """Take the lock that allows one growth at a time, until `tx` ends. Disables the idle timeout of `tx`."""
    await tx.execute("set local idle_in_transaction_session_timeout = 0")
    await tx.execute("select pg_advisory_xact_lock($1)", _GROWTH_LOCK)


async def begin_growth(db: Db, from_count: int, to_count: int) -> None:
    """Record a growth to `to_count`, which makes `verify_count` fail in every worker.

    No growth is recorded if one is already unfinished, or if the stored count is not `from_count`.
    """
    await db.execute(
        """
        with fenced as (
            update installation set revision = revision + 1 where partition_count = $1 returning 1
        )
        insert into partition_growth (target_count, sender_saved_at)
        select $2, (select min(saved_at) from checkpoints where stage = 'sender') from fenced
        on conflict do nothing
        """,
        from_count,
        to_count,
    )


async def get_sender_saved_at(db: Db) -> int:
    saved_at: int = await db.fetchval("select sender_saved_at from partition_growth")
    return saved_at


async def finish_growth(tx: Connection) -> None:
    """Make the target count the current count, so that workers can start again."""
    await tx.execute(
        """
        update installation set partition_count = target_count, revision = revision + 1 from partition_growth;
        delete from partition_growth
        """
    )


async def extend_start_offsets(db: Db, kind: str, from_count: int, to_count: int, max_age_ms: int) -> None:
    """Append offset 0 for each new partition to the `start_offsets` of the endpoints of `kind`.

    Only the endpoints that were created or enabled in the last `max_age_ms` are updated.
    """
    await db.execute(
        """
        update endpoints set start_offsets = start_offsets || $3
        where kind = $1 and length(start_offsets) = 8 * $2 and not deleted
            and greatest(created_at, enabled_at) > now_ms() - $4
        """,
        kind,
        from_count,
        bytes(8 * (to_count - from_count)),
        max_age_ms,
    )
