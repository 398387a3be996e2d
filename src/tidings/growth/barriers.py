"""Stores barriers: the end offsets of some topics at one step of a growth (a partition count increase).

Each barrier is written to Kafka before any stage uses it. A repeated `migrate` therefore uses the same
barriers, even if the database was restored to a time before the growth. The records are then sequenced in the
same order as before, and their events get the same versions.
"""

from collections.abc import Collection

import msgspec

from tidings.control.installation.restore import TOPIC, read_configuration_topic
from tidings.core.offsets import PartitionId
from tidings.core.partition_growth import BARRIER_KEY, Barrier, BarrierName
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.reader import Reader
from tidings.kafka.writes import require_ack
from tidings.settings import Settings


async def read_high_watermarks(settings: Settings, topics: Collection[str]) -> dict[PartitionId, int]:
    """Return the end offset of every partition of `topics`, including the records of open transactions."""
    async with (
        clients.open_admin_client(settings) as admin,
        clients.open_consumer(settings, isolation_level="read_uncommitted") as consumer,
    ):
        partitions = await kafka_admin.describe_partitions(admin, settings)
        partition_ids = [PartitionId(topic, i) for topic in topics for i in range(len(partitions[topic]))]
        end_offsets = await Reader(consumer, settings).get_end_offsets(partition_ids)
    return {partition_id: end_offsets[partition_id] for partition_id in partition_ids}


class BarrierLog:
    """The barriers of the growth from `from_count` to `to_count` partitions."""

    def __init__(self, settings: Settings, from_count: int, to_count: int) -> None:
        self._settings, self.from_count, self.to_count = settings, from_count, to_count
        # Barriers written before this timestamp are ignored, because they belong to a previous Kafka cluster.
        self.since = 0
        self.barriers: list[Barrier] = []  # the barriers of all growths, in log order

    async def reload(self) -> None:
        self.barriers = (await read_configuration_topic(self._settings, self.since)).barriers

    def find_barrier(self, name: BarrierName) -> Barrier | None:
        key = name, self.from_count, self.to_count
        return next((b for b in self.barriers if (b.name, b.from_count, b.to_count) == key), None)

    async def ensure_barrier(self, name: BarrierName, topics: Collection[str]) -> dict[PartitionId, int]:
        """Return the offsets of the barrier `name`. A new barrier is at the current end of `topics`."""
        end_offsets = await read_high_watermarks(self._settings, topics)
        while (barrier := self.find_barrier(name)) is None:
            offsets = {
                topic: [offset for key, offset in end_offsets.items() if key.topic == topic]
                for topic in topics
            }
            value = msgspec.json.encode(Barrier(name, self.from_count, self.to_count, offsets))
            async with clients.open_producer(self._settings) as producer, require_ack():
                topic_name = clients.get_topic_name(self._settings, TOPIC)
                await producer.send_and_wait(topic_name, value, BARRIER_KEY, partition=0)
            # Read the topic again, because the first barrier in the log applies. A killed `migrate` may have
            # written one concurrently.
            await self.reload()
        # A barrier's offset exceeds the end offset only if the topic was recreated after the barrier.
        return {
            partition_id: min(offset, end_offsets[partition_id])
            for partition_id, offset in barrier.get_offsets().items()
            if partition_id in end_offsets
        }
