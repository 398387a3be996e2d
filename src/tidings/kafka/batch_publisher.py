"""Publishes records for a CLI command that needs the partition and offset of each record."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from itertools import batched
from typing import NamedTuple

from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.writes import ProducerRecord, require_ack
from tidings.settings import Settings

_BATCH_SIZE = 1000


class RecordMetadata(NamedTuple):
    partition: int
    offset: int
    log_append_time: int


async def publish_batches(
    settings: Settings, topic: str, records: Sequence[ProducerRecord]
) -> AsyncIterator[list[RecordMetadata]]:
    """Publish `records` to `topic` in order, and yield the metadata of each acknowledged batch."""
    await kafka_admin.require_topics(settings)
    name = clients.get_topic_name(settings, topic)
    async with clients.open_producer(settings) as producer:
        for batch in batched(records, _BATCH_SIZE, strict=False):
            async with require_ack():
                futures = [
                    await producer.send(name, value, key, partition) for partition, key, value in batch
                ]
                acks = await asyncio.gather(*futures)
            yield [RecordMetadata(ack.partition, ack.offset, ack.timestamp) for ack in acks]
