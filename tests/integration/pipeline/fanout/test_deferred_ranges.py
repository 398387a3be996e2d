"""The fan-out's stored ranges of skipped events."""

import pytest

from tidings.pipeline.fanout.deferred_ranges import DeferredRanges
from tidings.storage.deferred_ranges import RangeKey, read_ranges


async def test_a_range_that_a_failed_save_took_is_stored_by_the_next_save(new_engine):
    db, key = (await new_engine(partitions=1)).db, RangeKey(0, "project:p")

    async def fail():
        raise ConnectionResetError

    async def succeed():
        pass

    ranges = DeferredRanges(db)
    ranges.mark_skipped(key, 5)
    with pytest.raises(ConnectionResetError):
        await ranges.save(fail)
    await ranges.save(succeed)
    assert await read_ranges(db) == {key: (5, 6)}
