"""Reads the metadata and offsets of a source's topic. These requests never auto-create the topic."""

import random
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Any

import aiokafka.client
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import (
    KafkaConnectionError,
    KafkaError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)
from aiokafka.protocol.metadata import MetadataRequest

from tidings.core.errors import UnavailableError
from tidings.core.sources import SourceStart, TopicMetadata, TopicOffsets
from tidings.kafka import clients
from tidings.kafka.topic_ids import TopicMetadataRequest, get_topic_id
from tidings.settings import Settings

# aiokafka has no option for `allow_auto_topic_creation`, so its metadata requests are patched to read this
# variable. A client's metadata task keeps the value that the variable had when the client started.
_allow_auto_creation = ContextVar("allow_auto_topic_creation", default=True)
aiokafka.client.MetadataRequest = lambda topics: MetadataRequest(topics, _allow_auto_creation.get())


class TopicNotFoundError(UnavailableError):
    def __init__(self, topic: str) -> None:
        super().__init__(f"Kafka has no topic {topic}.")


class TopicForbiddenError(UnavailableError):
    def __init__(self, topic: str) -> None:
        super().__init__(f"The Kafka principal lacks Describe or Read on topic {topic}.")


@asynccontextmanager
async def open_source_consumer(
    settings: Settings, *, fetch_max_wait_ms: int | None = None
) -> AsyncIterator[AIOKafkaConsumer]:
    """Yield a consumer that has no group, reads only committed records, and never auto-creates a topic."""
    async with AsyncExitStack() as stack:
        with _allow_auto_creation.set(False):
            consumer = await stack.enter_async_context(
                clients.open_consumer(settings, fetch_max_wait_ms=fetch_max_wait_ms)
            )
        yield consumer


async def _request_metadata(consumer: AIOKafkaConsumer, topic: str) -> Any:
    """Return the response of the first broker that responds."""
    client, last_error = consumer._client, KafkaConnectionError("No broker is known.")
    brokers = list(client.cluster.brokers())
    for broker in random.sample(brokers, len(brokers)):
        try:
            return await client.send(broker.nodeId, TopicMetadataRequest(topic))
        except KafkaError as error:
            last_error = error
    raise last_error


async def describe_topic(consumer: AIOKafkaConsumer, topic: str) -> TopicMetadata:
    """Raises TopicNotFoundError, TopicForbiddenError or KafkaError."""
    response = await _request_metadata(consumer, topic)
    [metadata] = response.to_object()["topics"]
    if (error_code := metadata["error_code"]) == UnknownTopicOrPartitionError.errno:
        raise TopicNotFoundError(topic)
    if error_code == TopicAuthorizationFailedError.errno:
        raise TopicForbiddenError(topic)
    if error_code:
        raise for_code(error_code)(topic)
    return TopicMetadata(response.cluster_id, get_topic_id(metadata), len(metadata["partitions"]))


async def list_offsets(
    consumer: AIOKafkaConsumer, topic: str, partitions: Iterable[int], position: SourceStart
) -> dict[int, int]:
    """Return each partition's log start offset for `earliest`, or its last stable offset for `latest`."""
    request = consumer.beginning_offsets if position == "earliest" else consumer.end_offsets
    offsets = await request([TopicPartition(topic, partition) for partition in partitions])
    return {tp.partition: offset for tp, offset in offsets.items()}


async def read_start_offsets(settings: Settings, topic: str, start: SourceStart) -> TopicOffsets:
    """Return the offsets at which a new source starts to read `topic`. Raises the errors of `describe_topic`.

    If `start` is `latest`, the result holds the last stable offsets. The source therefore reads every record
    of a transaction that commits after this call.
    """
    async with open_source_consumer(settings) as consumer:
        cluster_id, topic_id, partition_count = await describe_topic(consumer, topic)
        return TopicOffsets(
            await list_offsets(consumer, topic, range(partition_count), start), cluster_id, topic_id
        )
