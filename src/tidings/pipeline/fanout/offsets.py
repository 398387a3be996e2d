"""Backs up the fan-out's consumer group offsets in PostgreSQL.

Kafka deletes the offsets of a group that has been empty for a week.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping
from math import inf

from tidings.core import clock
from tidings.core.offsets import Checkpoint, PartitionId, resolve_checkpoints
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.reader import open_reader
from tidings.kafka.topology import FANOUT_STAGE, FANOUT_TOPIC
from tidings.pipeline.fanout.deferred_ranges import get_offset
from tidings.settings import Settings
from tidings.storage import checkpoints
from tidings.storage.deferred_ranges import Range, RangeKey
from tidings.storage.pool import Db, Pool
from tidings.telemetry import heartbeat

BACKUP_INTERVAL_SECONDS = 2.0


async def restore_group_offsets(db: Db, settings: Settings) -> None:
    """Commit the backed-up offset of each partition that has no committed group offset.

    If such a partition has no backup either, offset 0 is committed.

    Raises CheckpointOutOfRangeError if a partition would resume at an offset that Kafka no longer has.
    """
    async with clients.open_admin_client(settings) as admin, open_reader(settings) as reader:
        partition_count = len((await kafka_admin.describe_partitions(admin, settings))[FANOUT_TOPIC])
        partitions = [PartitionId(FANOUT_TOPIC, index) for index in range(partition_count)]
        committed = await kafka_admin.get_group_offsets(admin, settings, FANOUT_STAGE)
        start_checkpoints = resolve_checkpoints(
            partitions, committed, await checkpoints.read_checkpoints(db, FANOUT_STAGE)
        )
        await reader.validate_checkpoints(FANOUT_STAGE, start_checkpoints)
    if missing_offsets := {
        partition_id: start_checkpoints[partition_id].next_offset
        for partition_id in partitions
        if partition_id not in committed
    }:
        await kafka_admin.commit_group_offsets(settings, FANOUT_STAGE, missing_offsets)


async def run_backup_loop(
    db: Pool,
    settings: Settings,
    get_assigned_partitions: Callable[[], Collection[int]],
    load_deferred_ranges: Callable[[Collection[int]], Awaitable[Mapping[RangeKey, Range]]],
) -> None:
    """Store the assigned partitions' group offsets every BACKUP_INTERVAL_SECONDS.

    Each iteration also samples the partitions' end offsets. A partition's watermark is the time of the newest
    sample that is fully routed. A sample is fully routed when its end offset is at or before both the group
    offset and the start of every deferred range in that partition.
    """
    end_offset_history: deque[tuple[int, dict[PartitionId, int]]] = deque(maxlen=1000)
    previous_offsets: dict[PartitionId, int] = {}
    async with clients.open_admin_client(settings) as admin, open_reader(settings) as reader:
        while True:
            now = clock.get_time_ms()
            end_offsets = await reader.get_end_offsets(
                [PartitionId(FANOUT_TOPIC, index) for index in get_assigned_partitions()]
            )
            end_offset_history.append((now, end_offsets))
            offsets = await kafka_admin.get_group_offsets(admin, settings, FANOUT_STAGE)
            # The fan-out stores a deferred range before it commits the offsets in that range. Read the ranges
            # after the offsets, so that no range below a committed offset is missed.
            routed_offsets = dict(offsets)
            for key, span in (await load_deferred_ranges(get_assigned_partitions())).items():
                if (partition_id := PartitionId(FANOUT_TOPIC, key.partition)) in offsets:
                    routed_offsets[partition_id] = min(routed_offsets[partition_id], get_offset(span.start))
            backups = {}
            for partition_id in end_offsets.keys() & offsets.keys():
                caught_up_times = (
                    sampled_at
                    for sampled_at, sample in reversed(end_offset_history)
                    if sample.get(partition_id, inf) <= routed_offsets[partition_id]
                )
                backups[partition_id] = Checkpoint(
                    offsets[partition_id],
                    last_record_timestamp=clock.get_time_ms(),
                    watermark=next(caught_up_times, None),
                )
            await checkpoints.mirror_checkpoints(db, FANOUT_STAGE, backups)
            if all(
                checkpoint.next_offset >= end_offsets[partition_id]
                or checkpoint.next_offset != previous_offsets.get(partition_id)
                for partition_id, checkpoint in backups.items()
            ):
                heartbeat.record_heartbeat("group offset")
            previous_offsets = offsets
            await asyncio.sleep(BACKUP_INTERVAL_SECONDS)
