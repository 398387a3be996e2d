"""Compares what a stage has read with the end offsets that its consumer last saw."""

from collections.abc import Mapping

from aiokafka import AIOKafkaConsumer, TopicPartition

from tidings.core.offsets import Checkpoint, PartitionId
from tidings.kafka.reader import Record


def is_drained(consumer: AIOKafkaConsumer, fetched: Mapping[TopicPartition, list[Record]]) -> bool:
    """Return True if every partition in `fetched` has been read to its last stable offset.

    A partition with one unread offset also counts as fully read, because that offset may hold a transaction
    marker.
    """
    return all(
        (consumer.last_stable_offset(tp) or 0) <= records[-1].offset + 2 for tp, records in fetched.items()
    )


async def advance_watermarks(
    consumer: AIOKafkaConsumer,
    partition_ids: Mapping[TopicPartition, PartitionId],
    checkpoints: Mapping[PartitionId, Checkpoint],
) -> None:
    """For each checkpoint that has reached its end offset, set `watermark` to the time of the last poll.

    If a checkpoint is behind its end offset, `next_offset` is first set to the consumer's position.
    """
    for tp, partition_id in partition_ids.items():
        if (end_offset := consumer.last_stable_offset(tp)) is None:
            continue
        checkpoint = checkpoints[partition_id]
        # Unlike `next_offset`, the consumer's position advances past transaction markers and aborted records.
        if checkpoint.next_offset < end_offset:
            checkpoint.next_offset = await consumer.position(tp)
        if checkpoint.next_offset >= end_offset:
            checkpoint.watermark = consumer.last_poll_timestamp(tp)
