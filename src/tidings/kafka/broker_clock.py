"""Compares the brokers' clocks, which timestamp every record, with the local clock."""

import asyncio
from collections.abc import Collection
from typing import NamedTuple

from tidings.core import clock
from tidings.kafka import clients
from tidings.kafka.writes import require_ack
from tidings.settings import Settings

# `ClockOffsets.min_ms` and `max_ms` are clamped to `max_broker_offset` ± MAX_CLOCK_SKEW_MS. The clamp bounds
# the duration of `wait_until_after`.
MAX_CLOCK_SKEW_MS = 30 * clock.SECOND_MS
PROBE_TIMEOUT_SECONDS = 15
# Probes use this topic because both the API and the operator have write permission on it. A probe is a
# tombstone, which the sequencer skips.
_PROBE_TOPIC = "audit"


class ClockOffsets(NamedTuple):
    """The lowest and highest offset of the clocks that timestamp events.

    An offset is the number of milliseconds that a clock is ahead of the local clock.
    """

    min_ms: int
    max_ms: int

    @classmethod
    def from_broker_offsets(cls, broker_clock_offsets_ms: Collection[int]) -> ClockOffsets:
        """Return the range that covers `broker_clock_offsets_ms` and 0, clamped by MAX_CLOCK_SKEW_MS.

        The offset 0 is included because test events are timestamped by the local clock.
        """
        max_broker_offset = max(broker_clock_offsets_ms)
        return cls(
            min_ms=max(min(0, *broker_clock_offsets_ms), max_broker_offset - MAX_CLOCK_SKEW_MS),
            max_ms=min(max(0, max_broker_offset), max_broker_offset + MAX_CLOCK_SKEW_MS),
        )

    def get_max_event_timestamp(self) -> int:
        """Return an upper bound for the timestamps of the events published so far."""
        return clock.get_time_ms() + self.max_ms

    async def wait_until_after(self, timestamp: int) -> None:
        """Return once every new event gets a timestamp later than `timestamp`."""
        # Check again after each sleep, because the wall clock can be set back.
        while (remaining_ms := timestamp + 1 - clock.get_time_ms() - self.min_ms) > 0:  # noqa: ASYNC110
            await asyncio.sleep(remaining_ms / clock.SECOND_MS)


async def measure_clock_offsets(settings: Settings, partition_count: int) -> ClockOffsets:
    """Measure the brokers' clock offsets by writing a tombstone to each partition of one topic.

    Each acknowledgement contains the log append time of the partition's leader.
    """
    topic = clients.get_topic_name(settings, _PROBE_TOPIC)
    async with clients.open_producer(settings) as producer:

        async def measure_offset(partition: int) -> int:
            metadata = await producer.send_and_wait(topic, None, b"clock", partition)
            return int(metadata.timestamp) - clock.get_time_ms()

        async with require_ack(PROBE_TIMEOUT_SECONDS, f"It was a clock probe on topic {topic}."):
            offsets = await asyncio.gather(*map(measure_offset, range(partition_count)))
    return ClockOffsets.from_broker_offsets(offsets)
