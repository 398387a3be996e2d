"""Partition ids and checkpoints."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import Struct


class PartitionId(NamedTuple):
    """A topic partition. `topic` is the name without the installation's prefix."""

    topic: str
    partition: int


class Cursor(NamedTuple):
    """`offset` identifies the next record to process. Every record before `timestamp` has been processed."""

    offset: int
    timestamp: int


class Checkpoint(Struct):
    """A stage's progress in one partition."""

    next_offset: int = 0
    last_record_timestamp: int | None = None
    forwarded_offsets: dict[int, int] = {}  # by origin partition; only release 0.1 wrote this field
    watermark: int | None = None  # every record appended before this timestamp has been processed
    saved_at: int = 0
    epoch: int = 0  # a fencing token, incremented by each assignment, save and offset reset
    # The two fields below are set while some tenants' records are deferred: see `pipeline.deferral`.
    head_offset: int | None = None  # the main consumer's next offset; set only in a stored checkpoint
    tenant_cursors: dict[str, Cursor] = {}  # by tenant hash


def resolve_checkpoints(
    partition_ids: Collection[PartitionId],
    committed: Mapping[PartitionId, int],
    stored: Mapping[PartitionId, Checkpoint],
) -> dict[PartitionId, Checkpoint]:
    """Return each partition's checkpoint from `stored`. A partition missing from `stored` gets the default.

    If the consumer group's `committed` offset differs from `next_offset`, the result is a new checkpoint at
    the committed offset. Only `watermark` is copied to the new checkpoint.
    """
    checkpoints = {partition_id: stored.get(partition_id, Checkpoint()) for partition_id in partition_ids}
    for partition_id in checkpoints.keys() & committed.keys():
        if committed[partition_id] != checkpoints[partition_id].next_offset:
            checkpoints[partition_id] = Checkpoint(
                committed[partition_id], watermark=checkpoints[partition_id].watermark
            )
    return checkpoints
