"""Rules for the partition count, and for increasing it. An increase is called a growth.

A barrier holds the end offsets of some topics at one step of a growth. Barriers are written to the
`configuration` topic.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tidings.core.errors import ConfigurationError
from tidings.core.offsets import PartitionId

DEFAULT_PARTITION_COUNT = 8
MAX_PARTITION_COUNT = 1024
BARRIER_KEY = b"partition_growth"  # the Kafka key that distinguishes a barrier from a configuration change

PartitionCount = Annotated[int, Meta(ge=1, le=MAX_PARTITION_COUNT)]
# Which topics each barrier covers, and when their end offsets are recorded:
# - fence: the input topics, after the workers have stopped and before partitions are added.
# - input: the input topics, after partitions are added. Later records are sequenced with the new count.
# - pipeline: `events` and `deliveries`, after the last item that was partitioned with the old count.
BarrierName = Literal["fence", "input", "pipeline"]


class PartitionCounts(NamedTuple):
    current: int
    target: int | None = None  # set while a growth is unfinished

    def describe_mismatch(self, configured_count: int | None) -> str | None:
        """Return why TIDINGS_PARTITIONS=`configured_count` does not match the installation, or None."""
        count = self.target or self.current
        if configured_count is None or configured_count == count:
            return None
        problem = f"TIDINGS_PARTITIONS is {configured_count}, but this installation has {count} partitions"
        if configured_count < count:
            return f"{problem}, and the count cannot be lowered. Set it to {count}, or unset it."
        return f"{problem}. Run `tidings migrate` to raise the count, or set it to {count}."

    def reject_lower_count(self, configured_count: int | None) -> None:
        if configured_count is not None and configured_count < (self.target or self.current):
            raise ConfigurationError(self.describe_mismatch(configured_count))

    def describe_growth(self) -> str:
        return (
            f"The growth from {self.current} to {self.target} partitions is unfinished."
            " If `tidings migrate` is not running, run it again."
        )


class Barrier(Struct, rename="camel"):
    """The end offsets of some topics at one step of a growth."""

    name: BarrierName
    from_count: PartitionCount
    to_count: PartitionCount
    offsets: dict[str, list[Annotated[int, Meta(ge=0)]]]  # by topic, indexed by partition

    def __post_init__(self) -> None:
        if self.to_count <= self.from_count:
            raise ValueError("`toCount` must be greater than `fromCount`")

    def get_offsets(self) -> dict[PartitionId, int]:
        return {
            PartitionId(topic, partition): offset
            for topic, offsets in self.offsets.items()
            for partition, offset in enumerate(offsets)
        }


decode_barrier = msgspec.json.Decoder(Barrier).decode


def find_recorded_target(barriers: Iterable[Barrier], partition_count: int) -> int | None:
    """Return the `to_count` of the first barrier whose `from_count` is `partition_count`, or None."""
    return next((barrier.to_count for barrier in barriers if barrier.from_count == partition_count), None)
