"""A checkpoint's translation to a mirror skips no unprocessed record."""

import random
from bisect import bisect_left, bisect_right

import pytest

from tidings.core.offsets import Checkpoint, Cursor
from tidings.move.translation import compute_resume_time, translate_checkpoint


def translate(checkpoint, mirror_timestamps):
    resume_time = compute_resume_time(checkpoint.watermark, checkpoint.last_record_timestamp)
    offsets = bisect_left(mirror_timestamps, resume_time), bisect_right(mirror_timestamps, resume_time)
    return translate_checkpoint(checkpoint, resume_time, offsets, len(mirror_timestamps))


@pytest.mark.parametrize(
    ("watermark", "last_record_timestamp", "expected"),
    [
        (None, None, 0),
        (50_000, 50_400, 50_000),  # the stage has fetched records that it has not processed
        (50_005, 50_000, 50_000),
        (52_000, 50_000, 50_001),
        (500_000, 50_000, 470_000),
        (500_000, None, 470_000),
    ],
)
def test_the_resume_time_allows_for_clock_skew(watermark, last_record_timestamp, expected):
    assert compute_resume_time(watermark, last_record_timestamp) == expected


@pytest.mark.parametrize("seed", range(50))
def test_a_mirror_repeats_at_most_one_millisecond_and_nothing_if_it_has_the_same_offsets(seed):
    generator = random.Random(seed)
    timestamps = sorted(generator.randrange(1000, 1040) for _ in range(100))
    processed_count = generator.randrange(1, 100)
    last_timestamp = timestamps[processed_count - 1]
    checkpoint = Checkpoint(processed_count, last_timestamp, watermark=last_timestamp)
    assert translate(checkpoint, timestamps).next_offset == processed_count

    checkpoint.next_offset += 1000  # the mirror was created after earlier records had expired
    assert translate(checkpoint, timestamps).next_offset == timestamps.index(last_timestamp)


def test_cursors_are_kept_only_if_the_mirror_has_the_same_offsets():
    cursors = {"tenant": Cursor(1, 20)}
    checkpoint = Checkpoint(1, 50, watermark=20, head_offset=5, tenant_cursors=cursors)
    assert translate(checkpoint, [10, 20, 30]) == Checkpoint(
        1, watermark=20, head_offset=3, tenant_cursors=cursors
    )
    assert translate(checkpoint, [10, 10, 10, 20, 30]) == Checkpoint(3, watermark=20)
