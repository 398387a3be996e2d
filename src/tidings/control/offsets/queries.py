"""SQL that resets a checkpoint, and finds the deliveries whose Kafka records were lost."""

from collections.abc import Collection
from typing import NamedTuple

from tidings.core.offsets import PartitionId
from tidings.storage.pool import Db


class Run(NamedTuple):
    """The original send of a delivery, or one manual retry or replay of it."""

    delivery: str
    event: str
    endpoint: str
    number: int  # the run number: 0 for the original run, incremented by each manual retry or replay


async def reset_checkpoint(
    tx: Db,
    stage: str,
    partition_id: PartitionId,
    *,
    expected_offset: int,
    new_offset: int,
    is_topic_recreated: bool,
) -> None:
    """Set the checkpoint to `new_offset`, and fence the checkpoint's owner.

    A missing checkpoint is created. An existing checkpoint changes only if it is at `expected_offset`. If
    `is_topic_recreated`, also clear the columns that contain offsets of the deleted topic.
    """
    await tx.execute(
        """
        insert into checkpoints as p (stage, topic, partition, next_offset) values ($1, $2, $3, $5)
        on conflict (stage, topic, partition) do update
        set next_offset = $5, last_record_timestamp = null, owner_id = null, epoch = p.epoch + 1,
            forwarded_offsets = case when $6 then '{}' else p.forwarded_offsets end,
            tenant_cursors = case when $6 then '{}' else p.tenant_cursors end,
            head_offset = case when $6 then null else p.head_offset end
        where p.next_offset = $4
        """,
        stage,
        *partition_id,
        expected_offset,
        new_offset,
        is_topic_recreated,
    )


async def record_reset(tx: Db) -> None:
    await tx.execute("update installation set reset_at = now_ms()")


async def get_pending_reset_time(db: Db) -> int | None:
    reset_at: int | None = await db.fetchval("select reset_at from installation")
    return reset_at


async def clear_pending_reset(db: Db, reset_at: int) -> None:
    await db.execute("update installation set reset_at = null where reset_at = $1", reset_at)


# A manual retry or a replay is pending once it has a row in `runs`, even if `deliveries.run` is still lower.
_ORPHANED_RUNS_SQL = """
    select id, event, endpoint, greatest(run, claimed)
    from deliveries d left join lateral (
        select run, state from runs where delivery = d.id order by run desc limit 1
    ) r (claimed, claimed_state) on true
    where (state = 'pending' or claimed > run and coalesce(claimed_state, 'pending') = 'pending')
        and not exists (select from backlog b where b.endpoint = d.endpoint and b.id = d.id)
"""


async def find_orphaned_runs(db: Db, after_id: str, last_id: str) -> set[Run]:
    """Return the runs that are unfinished in history and absent from the backlog.

    Only deliveries with an id in (`after_id`, `last_id`] are checked. The Kafka record of each returned run
    is either lost or not yet consumed.
    """
    return {
        Run(*row)
        for row in await db.fetch(f"{_ORPHANED_RUNS_SQL} and id > $1 and id <= $2", after_id, last_id)
    }


async def filter_orphaned_runs(db: Db, runs: Collection[Run]) -> set[Run]:
    """Return the subset of `runs` that is still orphaned."""
    rows = await db.fetch(
        f"{_ORPHANED_RUNS_SQL} and id = any($1::text[]::uuid[])", [run.delivery for run in runs]
    )
    return {Run(*row) for row in rows}.intersection(runs)
