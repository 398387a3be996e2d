"""Reads the current metadata of the Tidings topics from the brokers."""

from typing import Any, NamedTuple

from tidings.core import clock
from tidings.core.offsets import PartitionId
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.reader import OffsetRange, Reader
from tidings.settings import Settings

_MAX_CLOCK_SKEW_MS = 10 * clock.SECOND_MS


class ClusterMetadata(NamedTuple):
    """A snapshot of the Tidings topics that exist, keyed by unprefixed topic name."""

    broker_count: int
    partitions: dict[str, list[dict[str, Any]]]
    topic_configs: dict[str, dict[str, str]]
    offset_ranges: dict[PartitionId, OffsetRange]  # omits partitions without a leader
    # Partitions with a record timestamp more than _MAX_CLOCK_SKEW_MS ahead of the local clock.
    future_timestamp_partitions: list[PartitionId]


async def fetch_cluster_metadata(settings: Settings) -> ClusterMetadata:
    async with clients.open_admin_client(settings) as admin, clients.open_consumer(settings) as consumer:
        broker_count = len((await admin.describe_cluster())["brokers"])
        partitions = await kafka_admin.describe_partitions(admin, settings)
        topic_configs = {
            name: (await kafka_admin.describe_topic_config(admin, clients.get_topic_name(settings, name)))[0]
            for name in partitions
        }
        partitions_with_leader = [
            PartitionId(name, partition["partition"])
            for name in partitions
            for partition in partitions[name]
            if partition["leader"] >= 0
        ]
        if not partitions_with_leader:
            return ClusterMetadata(broker_count, partitions, topic_configs, {}, [])
        offset_ranges = await Reader(consumer, settings).get_offset_ranges(partitions_with_leader)
        partition_ids = clients.map_topic_partitions(settings, partitions_with_leader)
        future_offsets = await consumer.offsets_for_times(
            dict.fromkeys(partition_ids, clock.get_time_ms() + _MAX_CLOCK_SKEW_MS)
        )
        future_partitions = [partition_ids[tp] for tp, offset in future_offsets.items() if offset]
        return ClusterMetadata(broker_count, partitions, topic_configs, offset_ranges, future_partitions)
