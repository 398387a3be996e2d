"""Moves `backlog` rows and their shared events between partitions, while no sender owns any partition."""

from collections.abc import Mapping

from tidings.core.partition_growth import MAX_PARTITION_COUNT
from tidings.storage import backlog, backlog_order
from tidings.storage.backlog_events import IS_UNREFERENCED
from tidings.storage.pool import Connection

_ALL_PARTITIONS = range(MAX_PARTITION_COUNT)
_TARGETS = "unnest($1::text[]::uuid[], $2::int[]) t (endpoint, partition)"


async def lock_and_list_endpoints(tx: Connection) -> list[str]:
    """Lock `backlog`, and return the endpoints that have rows.

    The lock blocks concurrent writes from a data erasure, or from a stopping sender that is storing results.
    """
    await tx.execute("lock table backlog in exclusive mode")
    return [row["endpoint"] for row in await backlog.summarize_endpoints(tx, _ALL_PARTITIONS)]


async def move_rows(tx: Connection, partitions: Mapping[str, int]) -> None:
    """Move each endpoint's rows to `partitions[endpoint]`.

    Also completes the work that was queued for the previous partitions' senders: deletes unreferenced events,
    and unblocks the first row of each changed ordering key.
    """
    arguments = list(partitions), list(partitions.values())
    await tx.execute(
        f"""
        insert into backlog_events (id, partition, event, event_size)
        select e.id, moved.new_partition, e.event, e.event_size from (
            select distinct b.event_id, b.partition, t.partition as new_partition
            from backlog b join {_TARGETS} using (endpoint)
            where b.event_id is not null and b.partition <> t.partition
        ) moved join backlog_events e on (e.id, e.partition) = (moved.event_id, moved.partition)
        on conflict do nothing
        """,
        *arguments,
    )
    await tx.execute(
        f"""
        update backlog b set partition = t.partition from {_TARGETS}
        where b.endpoint = t.endpoint and b.partition <> t.partition
        """,
        *arguments,
    )
    await tx.execute(f"delete from backlog_events e where {IS_UNREFERENCED}")
    await tx.execute("delete from backlog_cleanup_queue")
    await backlog_order.unblock_first_rows(tx, await backlog_order.pop_changed_keys(tx, _ALL_PARTITIONS))
