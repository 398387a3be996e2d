"""Chooses partitions for records that need no particular partition."""

STICKY_RECORD_COUNT = 256


class StickyPartitioner:
    """Assigns partitions round-robin, but advances only after STICKY_RECORD_COUNT records.

    Consecutive records therefore share one large batch, instead of forming a small batch for each partition.
    """

    def __init__(self) -> None:
        self._index = self._record_count = 0

    def choose_partition(self, record_count: int, partition_count: int) -> int:
        if self._record_count >= STICKY_RECORD_COUNT:
            self._index, self._record_count = self._index + 1, 0
        self._record_count += record_count
        return self._index % partition_count
