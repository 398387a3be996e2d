"""Reads how far history has caught up with Kafka, and waits for it to catch up."""

import asyncio
from collections.abc import Collection
from time import monotonic

from tidings.core.offsets import PartitionId
from tidings.kafka.reader import open_reader
from tidings.runtime import Runtime
from tidings.storage import checkpoints as storage_checkpoints

CATCH_UP_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 0.1
HISTORY_STAGES = "sequencer", "fanout", "projector"  # in the order in which they process a record


async def get_history_watermark(runtime: Runtime) -> int | None:
    """Return the lowest watermark of HISTORY_STAGES, or None if one of these stages has no watermark.

    History includes every record that was appended before the returned time.
    """
    watermarks = await storage_checkpoints.get_stage_watermarks(runtime.pool)
    return min(watermarks.get(stage) or 0 for stage in HISTORY_STAGES) or None


async def wait_for_history(
    runtime: Runtime, input_topics: Collection[str], timeout_seconds: float | None = None
) -> bool:
    """Wait until history has every record currently in `input_topics`. Return False on timeout."""
    deadline = monotonic() + (timeout_seconds or CATCH_UP_TIMEOUT_SECONDS)
    # Wait for the sequencer twice, since it may forward a record to another partition of the same topic.
    steps = ("sequencer", input_topics), ("sequencer", input_topics), ("projector", ["events"])
    async with open_reader(runtime.settings) as reader:
        for stage, topics in steps:
            end_offsets = await reader.get_end_offsets(
                [PartitionId(topic, partition) for topic in topics for partition in range(runtime.partitions)]
            )
            while True:
                checkpoints = await storage_checkpoints.read_checkpoints(runtime.pool, stage)
                if all(checkpoints[partition].next_offset >= end for partition, end in end_offsets.items()):
                    break
                if monotonic() > deadline:
                    return False
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
    return True
