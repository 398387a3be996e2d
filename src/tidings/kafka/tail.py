"""Reads the last records of any topic, without joining a consumer group."""

import asyncio
from collections.abc import Collection
from heapq import nlargest

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from tidings.core.errors import UnavailableError
from tidings.kafka.reader import pause_finished_partitions

_TIMEOUT_SECONDS = 15
# Each pass reads the last `count * factor` offsets of every partition. The second pass runs only if the first
# finds too few records. Transaction markers, aborted records and compaction leave offsets with no record.
_LOOKBACK_FACTORS = 1, 100


async def read_last_records(
    consumer: AIOKafkaConsumer, partitions: Collection[TopicPartition], count: int
) -> list[ConsumerRecord]:
    """Return the `count` newest records of `partitions`, oldest first. The partitions must exist."""
    consumer.assign(list(partitions))
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            start_offsets = await consumer.beginning_offsets(list(partitions))
            end_offsets = await consumer.end_offsets(list(partitions))
            for factor in _LOOKBACK_FACTORS:
                ranges = {
                    tp: range(max(start_offsets[tp], end - count * factor), end)
                    for tp, end in end_offsets.items()
                }
                records = await _read_newest(consumer, ranges, count)
                if len(records) == count or all(ranges[tp].start == start_offsets[tp] for tp in ranges):
                    break
    except TimeoutError:
        raise UnavailableError(f"Kafka did not return the last records in {_TIMEOUT_SECONDS} s.") from None
    return records


async def _read_newest(
    consumer: AIOKafkaConsumer, ranges: dict[TopicPartition, range], count: int
) -> list[ConsumerRecord]:
    """Read the offsets in `ranges`, and return the `count` newest records, oldest first."""
    pending = {tp: offsets.stop for tp, offsets in ranges.items() if offsets}
    for tp, offsets in ranges.items():
        consumer.seek(tp, offsets.start)
    consumer.pause(*ranges.keys() - pending.keys())
    consumer.resume(*pending)
    newest: list[ConsumerRecord] = []
    while pending:
        for tp, records in (await consumer.getmany(timeout_ms=100)).items():
            in_range = [record for record in records if record.offset in ranges[tp]]
            newest = nlargest(count, newest + in_range, key=_get_sort_key)
        await pause_finished_partitions(consumer, pending)
    return newest[::-1]


def _get_sort_key(record: ConsumerRecord) -> tuple[int, int, int]:
    return record.timestamp, record.partition, record.offset
