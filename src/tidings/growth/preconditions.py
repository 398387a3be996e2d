"""Checks a growth's preconditions before it fences the roles, so that a failed check causes no downtime."""

from tidings.core.offsets import PartitionId
from tidings.growth.routing import read_fanout_checkpoints
from tidings.kafka import admin as kafka_admin
from tidings.kafka.reader import open_reader
from tidings.kafka.topology import FANOUT_STAGE, FANOUT_TOPIC, STAGE_TOPICS
from tidings.runtime import Runtime
from tidings.storage import checkpoints


async def check_preconditions(runtime: Runtime, target_count: int) -> None:
    """Raise if an ACL is missing, if Kafka refuses `target_count`, or if a checkpoint is out of range."""
    settings = runtime.settings
    await kafka_admin.require_topics(settings, "migrate")
    await kafka_admin.validate_partition_count(settings, target_count)
    fanout_partitions = [PartitionId(FANOUT_TOPIC, partition) for partition in range(runtime.partitions)]
    async with open_reader(settings) as reader:
        for stage in STAGE_TOPICS:
            stored = await (
                read_fanout_checkpoints(runtime, fanout_partitions)
                if stage == FANOUT_STAGE
                else checkpoints.read_checkpoints(runtime.pool, stage)
            )
            await reader.validate_checkpoints(stage, stored)
