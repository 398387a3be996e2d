"""Reads offset ranges of several partitions as one stream, in timestamp order."""

import heapq
from collections import deque
from collections.abc import AsyncIterator, Collection, Mapping
from time import monotonic

from aiokafka import TopicPartition

from tidings.core.errors import UnavailableError
from tidings.core.offsets import PartitionId
from tidings.kafka import clients
from tidings.kafka.reader import Record, pause_finished_partitions
from tidings.settings import Settings

# Longer than the default `transaction.timeout.ms` of 60 s, because an open transaction blocks a read.
READ_TIMEOUT_SECONDS = 90


async def read_merged(settings: Settings, ranges: Mapping[PartitionId, range]) -> AsyncIterator[list[Record]]:
    """Yield batches of the records in `ranges`. Records with equal timestamps are in partition order."""
    partition_ids = clients.map_topic_partitions(settings, (key for key in ranges if ranges[key]))
    if not (unread := {tp: ranges[key].stop for tp, key in partition_ids.items()}):
        return
    buffers = {tp: deque[Record]() for tp in unread}
    async with clients.open_consumer(settings) as consumer:
        consumer.assign(list(unread))
        for tp, key in partition_ids.items():
            consumer.seek(tp, ranges[key].start)
        last_fetch_at = monotonic()
        while unread:
            consumer.resume(*(tp for tp in unread if not buffers[tp]))
            for tp, records in (await consumer.getmany(timeout_ms=200)).items():
                buffers[tp].extend(record for record in records if record.offset < unread[tp])
                consumer.pause(tp)  # bounds the memory of a partition that is ahead of the others
                last_fetch_at = monotonic()
            await pause_finished_partitions(consumer, unread)
            if batch := pop_merged_records(buffers, unread.keys()):
                yield batch
                last_fetch_at = monotonic()
            elif unread and monotonic() - last_fetch_at > READ_TIMEOUT_SECONDS:
                topic, partition = next(tp for tp in unread if not buffers[tp])
                raise UnavailableError(
                    f"Kafka returned no records of {topic}/{partition} for {READ_TIMEOUT_SECONDS} s."
                    " Check whether a producer has left a transaction open."
                )


def pop_merged_records(
    buffers: Mapping[TopicPartition, deque[Record]], unread: Collection[TopicPartition]
) -> list[Record]:
    """Pop records in timestamp order, until a partition in `unread` has an empty buffer.

    That partition's next record could be older than any of the remaining records.
    """
    if not all(buffers[tp] for tp in unread):
        return []
    heads = [(buffer[0].timestamp, tp) for tp, buffer in buffers.items() if buffer]
    heapq.heapify(heads)
    records = []
    while heads:
        _, tp = heapq.heappop(heads)
        records.append(buffers[tp].popleft())
        if buffers[tp]:
            heapq.heappush(heads, (buffers[tp][0].timestamp, tp))
        elif tp in unread:
            break
    return records
