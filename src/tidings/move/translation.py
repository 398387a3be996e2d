"""Translates a checkpoint to a mirror of its topic. A mirror keeps timestamps, but usually not offsets."""

from tidings.core import clock
from tidings.core.offsets import Checkpoint
from tidings.kafka.broker_clock import MAX_CLOCK_SKEW_MS

# A partition was idle if its watermark exceeds the last processed record's timestamp by more than this value.
# In an idle partition, no unread record has the same timestamp as the last processed record.
IDLE_THRESHOLD_MS = clock.SECOND_MS


def compute_resume_time(watermark: int | None, last_record_timestamp: int | None) -> int:
    """Return a timestamp such that every earlier record of the partition has been processed.

    While a stage has unread records, `watermark` is a record's timestamp. Otherwise it comes from the stage's
    own clock, which may be ahead of the broker's by up to MAX_CLOCK_SKEW_MS.
    """
    if watermark is None:
        return 0
    lower_bound = last_record_timestamp or 0
    if watermark - lower_bound > IDLE_THRESHOLD_MS:
        lower_bound += 1
    return min(watermark, max(lower_bound, watermark - MAX_CLOCK_SKEW_MS))


def translate_checkpoint(
    checkpoint: Checkpoint, resume_time: int, resume_offsets: tuple[int, int], end_offset: int
) -> Checkpoint:
    """Return the equivalent of `checkpoint` in a mirror partition that ends at `end_offset`.

    `resume_offsets` has two offsets in the mirror: the first record at or after `resume_time`, and the first
    record after `resume_time`. The records in that range have equal timestamps, so only an offset can show
    which were processed.

    If `checkpoint.next_offset` is in the range, the mirror is assumed to have the same offsets. Otherwise
    reading restarts at the start of the range. In that case `checkpoint.tenant_cursors` is discarded, so
    every later record is processed again.
    """
    range_start, range_end = resume_offsets
    if not range_start <= checkpoint.next_offset <= range_end:
        return Checkpoint(range_start, watermark=resume_time, saved_at=checkpoint.saved_at)
    return Checkpoint(
        checkpoint.next_offset,
        watermark=resume_time,
        saved_at=checkpoint.saved_at,
        head_offset=checkpoint.head_offset and min(checkpoint.head_offset, end_offset),
        tenant_cursors=checkpoint.tenant_cursors,
    )
