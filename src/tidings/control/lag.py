"""Computes a stage's lag from its stored checkpoints, so the lag of a stopped stage keeps increasing."""

import math
from collections.abc import Mapping

from tidings.core import clock
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.kafka.metadata import ClusterMetadata


def get_watermark_lag_seconds(watermark: int, now: int) -> float:
    """Return the age of `watermark`, or 0 if it is in the future. Both arguments are epoch milliseconds."""
    return max(now - watermark, 0) / clock.SECOND_MS


def get_stage_lag_seconds(
    checkpoints: Mapping[PartitionId, Checkpoint], metadata: ClusterMetadata | None, now: int
) -> float:
    """Return the maximum lag over the partitions in `checkpoints`."""
    return max((_get_partition_lag_seconds(*item, metadata, now) for item in checkpoints.items()), default=0)


def get_headroom_seconds(
    checkpoints: Mapping[PartitionId, Checkpoint], metadata: ClusterMetadata, now: int
) -> float:
    """Return the seconds until retention may delete a record that the stage has not read.

    The result is never negative. It is 0 if an unread record is already deleted. Otherwise, it is infinite
    if no topic has a `retention.ms` limit.
    """
    min_headroom_seconds = math.inf
    for partition_id, checkpoint in checkpoints.items():
        if offset_range := metadata.offset_ranges.get(partition_id):
            if checkpoint.next_offset < offset_range.start:
                return 0
            if (retention_ms := int(metadata.topic_configs[partition_id.topic].get("retention.ms", -1))) >= 0:
                lag_seconds = _get_partition_lag_seconds(partition_id, checkpoint, metadata, now)
                min_headroom_seconds = min(min_headroom_seconds, retention_ms / clock.SECOND_MS - lag_seconds)
    return max(min_headroom_seconds, 0)


def _get_partition_lag_seconds(
    partition_id: PartitionId, checkpoint: Checkpoint, metadata: ClusterMetadata | None, now: int
) -> float:
    offset_range = metadata.offset_ranges.get(partition_id) if metadata else None
    # A stage that has never caught up has no watermark, so its lag starts at the oldest record.
    oldest_timestamp = offset_range.first_timestamp if offset_range else None
    return get_watermark_lag_seconds(checkpoint.watermark or oldest_timestamp or checkpoint.saved_at, now)
