import pytest

from tidings.kafka.sticky_partitioner import STICKY_RECORD_COUNT, StickyPartitioner


@pytest.mark.parametrize("request_size", [1, STICKY_RECORD_COUNT // 2, 2 * STICKY_RECORD_COUNT])
def test_partitioner_stays_on_each_partition_in_turn(request_size):
    partitioner, repeat_count = StickyPartitioner(), max(STICKY_RECORD_COUNT // request_size, 1)
    expected = [partition for partition in (0, 1, 2, 3, 0) for _ in range(repeat_count)]
    assert [partitioner.choose_partition(request_size, 4) for _ in expected] == expected
