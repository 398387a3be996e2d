"""Writes the records of a retraction to the input topics."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from uuid import uuid4

import msgspec
from aiokafka import AIOKafkaProducer

from tidings.core.key_releases import KeyRelease, encode_release_batch
from tidings.kafka import clients
from tidings.kafka.buffered_producer import INTERNAL_HEADER
from tidings.kafka.topology import compute_partition
from tidings.kafka.writes import ProducerRecord, require_ack
from tidings.kinds.payments.event_types import NAME as PAYMENTS
from tidings.kinds.payments.retraction import Retraction
from tidings.runtime import Runtime


class RetractionProducer:
    """Each `publish_*` method returns once Kafka has acknowledged its records."""

    def __init__(self, runtime: Runtime, client: AIOKafkaProducer) -> None:
        self._runtime, self._client = runtime, client
        self._written_topics: set[str] = set()

    def pop_written_topics(self) -> set[str]:
        """Return the topics that were written since the last call."""
        topics, self._written_topics = self._written_topics, set()
        return topics

    async def publish_retractions(self, retractions: Iterable[Retraction]) -> None:
        """Write each of `retractions` to the partition of its stream."""
        records = [
            (
                compute_partition(retraction.payment_id, self._runtime.partitions),
                retraction.payment_id.encode(),
                msgspec.json.encode(retraction),
            )
            for retraction in retractions
        ]
        await self._publish(PAYMENTS, records)

    async def publish_releases(
        self, topic: str, owner: str, releases: Collection[KeyRelease], ttl_ms: int | None
    ) -> None:
        """Write `releases` as one batch to every partition of `topic`."""
        if releases:
            async with require_ack():
                topic_name = clients.get_topic_name(self._runtime.settings, topic)
                partition_count = len(await self._client.partitions_for(topic_name))
            value = encode_release_batch(str(uuid4()), owner, list(releases), partition_count, ttl_ms)
            await self._publish(topic, [(partition, None, value) for partition in range(partition_count)])

    async def _publish(self, topic: str, records: Sequence[ProducerRecord]) -> None:
        if not records:
            return
        self._written_topics.add(topic)
        topic_name, headers = clients.get_topic_name(self._runtime.settings, topic), [(INTERNAL_HEADER, b"")]
        async with require_ack():
            acks = [
                await self._client.send(topic_name, value, key, partition, headers=headers)
                for partition, key, value in records
            ]
            await asyncio.gather(*acks)
