"""The id of the installation's Kafka cluster, and the state of a move to another cluster."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from tidings.core.config_changes import ConfigChange, decode_config_change
from tidings.core.errors import FencedError
from tidings.core.markers import Marker
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.storage.markers import decode_marker
from tidings.storage.pool import Connection, Db

MOVE_IN_PROGRESS = "A move to another Kafka cluster has begun. Complete it, or run `tidings move cancel`."

_MOVE_LOCK = 0x71D1_0024


class ClusterState(NamedTuple):
    cluster_id: str | None
    moved_at: int
    is_moving: bool
    drained_at: int | None


async def get_state(db: Db) -> ClusterState:
    query = "select kafka_cluster_id, kafka_moved_at, is_moving, drained_at from installation"
    [row] = await db.fetch(query)
    return ClusterState(*row)


async def initialize_cluster_id(db: Db, cluster_id: str | None) -> None:
    await db.execute(
        "update installation set kafka_cluster_id = $1 where kafka_cluster_id is null", cluster_id
    )


async def try_lock_move(tx: Connection) -> bool:
    """Lock out other `move` commands until `tx` ends. Return False if another command holds the lock."""
    await tx.execute("set local idle_in_transaction_session_timeout = 0")
    return bool(await tx.fetchval("select pg_try_advisory_xact_lock($1)", _MOVE_LOCK))


async def set_fence(tx: Connection) -> None:
    """Set `is_moving` and clear `drained_at`. Increment `revision`, so that workers notice and stop."""
    await tx.execute(
        """
        update installation set is_moving = true, drained_at = null, revision = revision + 1,
            fenced_sender_saved_at = coalesce(
                fenced_sender_saved_at, (select min(saved_at) from checkpoints where stage = 'sender')
            )
        """
    )


async def clear_fence(tx: Connection) -> None:
    await tx.execute(
        "update installation set is_moving = false, drained_at = null, fenced_sender_saved_at = null"
    )
    await delete_config_changes(tx)


async def verify_unmoved(db: Db, expected_cluster_id: str | None) -> str | None:
    """Return the stored cluster id.

    Raises FencedError during a move, or if both ids are known and the stored id is not `expected_cluster_id`.
    """
    state = await get_state(db)
    if state.is_moving:
        raise FencedError(MOVE_IN_PROGRESS)
    if expected_cluster_id and state.cluster_id and expected_cluster_id != state.cluster_id:
        raise FencedError(f"The installation has moved to the Kafka cluster {state.cluster_id}.")
    return state.cluster_id


async def get_sender_saved_at(db: Db) -> int:
    saved_at: int = await db.fetchval("select fenced_sender_saved_at from installation")
    return saved_at


async def save_drain(tx: Connection, drained_at: int, changes: Iterable[ConfigChange]) -> None:
    await tx.execute("update installation set drained_at = $1", drained_at)
    await delete_config_changes(tx)
    await tx.copy_records_to_table(
        "moved_config_changes", records=[(msgspec.json.encode(change),) for change in changes]
    )


async def list_config_changes(db: Db) -> list[ConfigChange]:
    return [decode_config_change(row[0]) for row in await db.fetch("select change from moved_config_changes")]


async def delete_config_changes(tx: Connection) -> None:
    await tx.execute("delete from moved_config_changes")


async def list_markers(db: Db) -> list[Marker]:
    return [decode_marker(row[0]) for row in await db.fetch("select marker from markers order by created_at")]


async def switch_cluster(
    tx: Connection,
    cluster_id: str,
    moved_at: int,
    checkpoints: Mapping[str, Mapping[PartitionId, Checkpoint]],
) -> None:
    """Store `cluster_id` and each stage's `checkpoints`, and delete the other offsets of the old cluster.

    Offsets that are stored with a timestamp are kept. They stay valid, because every record in the new
    cluster has a later timestamp. These are the offsets in the sequencer's high-water marks, in its unique
    keys, and in payment retractions.
    """
    rows = [
        {"stage": stage, **partition_id._asdict(), **msgspec.structs.asdict(checkpoint)}
        for stage, stage_checkpoints in checkpoints.items()
        for partition_id, checkpoint in stage_checkpoints.items()
    ]
    await tx.execute("delete from checkpoints; delete from deferred_ranges")
    await tx.execute(
        "insert into checkpoints select * from jsonb_populate_recordset(null::checkpoints, $1)",
        msgspec.json.encode(rows).decode(),
    )
    await tx.execute("update endpoints set start_offsets = '' where start_offsets <> ''")
    await tx.execute(
        "update installation set kafka_cluster_id = $1, kafka_moved_at = $2", cluster_id, moved_at
    )
    await clear_fence(tx)
