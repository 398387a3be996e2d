"""Queries on `source_checkpoints`, which has the offsets consumed from each source (an external topic)."""

from collections.abc import Collection, Mapping

import msgspec
from msgspec.structs import astuple

from tidings.core.errors import FencedError
from tidings.core.offsets import PartitionId
from tidings.core.source_offsets import LogPosition
from tidings.core.sources import Source
from tidings.storage.checkpoints import Assignment
from tidings.storage.pool import Db, Pool, transaction


async def acquire_partitions(
    pool: Pool, source: Source, partition_ids: Collection[PartitionId], sequencer_assignment: Assignment
) -> Assignment:
    """Acquire `partition_ids` of `source`.

    Raises FencedError if `source` was deleted or its topic has changed, or if another process has taken over
    `sequencer_assignment`.
    """
    async with transaction(pool) as tx:
        # The timeout releases the row lock if this process is suspended or disconnected.
        await tx.execute("set local idle_in_transaction_session_timeout = '20s'")
        await sequencer_assignment.verify_ownership(tx)
        if not await tx.fetch("select from sources where id = $1 and not deleted for share", source.id):
            raise FencedError(f"Source {source.name} was deleted, or its topic has changed.")
        return await Assignment.acquire_partitions(tx, source.id, partition_ids, "source_checkpoints")


async def read_positions(db: Db, source: Source) -> dict[int, LogPosition]:
    rows = await db.fetch("select * from source_checkpoints where stage = $1", source.id)
    return {row["partition"]: msgspec.convert(dict(row), LogPosition) for row in rows}


async def save_positions(pool: Pool, assignment: Assignment, positions: Mapping[int, LogPosition]) -> None:
    """Store `positions`, which must have an entry for each partition of `assignment`.

    Raises FencedError if `assignment` no longer owns the partitions.
    """
    for partition_id, checkpoint in assignment.checkpoints.items():
        checkpoint.next_offset = positions[partition_id.partition].next_offset
    async with transaction(pool) as tx:
        await assignment.save_checkpoints(tx, assignment.checkpoints)
        await tx.execute(
            """
            update source_checkpoints stored
            set cluster_id = new.cluster_id, topic_id = new.topic_id, reset_count = new.reset_count,
                expired_count = new.expired_count
            from unnest($2::int[], $3::bigint[], $4::text[], $5::text[], $6::int[], $7::bigint[])
                new (partition, next_offset, cluster_id, topic_id, reset_count, expired_count)
            where stored.stage = $1 and stored.partition = new.partition
            """,
            assignment.stage,
            list(positions),
            *zip(*map(astuple, positions.values()), strict=True),
        )
    assignment.increment_epochs()
