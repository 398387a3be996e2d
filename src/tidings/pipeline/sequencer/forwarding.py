"""Detects a record that the engine has written to a partition twice, as happens after a crash.

The sequencer forwards a record from its origin partition to the partition that owns its stream. Each tenant's
records are forwarded in offset order. So the target partition's owner keeps a high-water mark (the highest
offset seen) for each origin partition. The marks are per tenant, because a deferred tenant's records are
forwarded late.

Records that a source maps from an external topic have separate marks, for each partition of that topic.
Marks never expire, unlike the record ids that are stored for deduplication.
"""

from collections.abc import Mapping
from functools import lru_cache

import msgspec

from tidings.core.ids import hash_parts
from tidings.core.source_header import SourceHeader
from tidings.pipeline.sequencer.parser import ConsumedRecord

# Origin partition -> the highest offset and timestamp.
type _HighWaterMarks = dict[int, tuple[int, int]]
# Source partition -> epoch -> the highest offset. The oldest epoch is first.
type _SourceMarks = dict[int, dict[int, int]]

# The number of epochs (see `source_offsets.compute_epoch`) whose marks are kept for each source partition.
# A stale process or a restore can produce records of an earlier epoch after those of a later epoch.
MAX_SOURCE_EPOCHS = 4

_decode_marks = msgspec.msgpack.Decoder(dict[int, tuple[int, int]]).decode
_decode_source_marks = msgspec.msgpack.Decoder(dict[int, dict[int, int]]).decode


@lru_cache(maxsize=1 << 12)
def _get_source_marks_key(source: str, kind: str, tenant: str, partition: int) -> bytes:
    return hash_parts("source", source, kind, tenant, str(partition))


def get_marks_key(consumed: ConsumedRecord, tenant: str) -> bytes | None:
    """Return the `stream_state` key of the high-water marks for `consumed`, or None if it has no marks."""
    if consumed.is_forwarded:
        return hash_parts("forwarded", consumed.kind.name, tenant, str(consumed.record.partition))
    if header := consumed.source_header:
        return _get_source_marks_key(header.source, consumed.kind.name, tenant, consumed.record.partition)
    return None


class ForwardTracker:
    """The high-water marks that one batch reads and changes."""

    def __init__(self, stored_marks: Mapping[bytes, bytes]) -> None:
        self._stored_marks = stored_marks
        self._marks: dict[bytes, _HighWaterMarks] = {}
        self._source_marks: dict[bytes, _SourceMarks] = {}

    def detect_repeat(self, key: bytes, consumed: ConsumedRecord, partition_marks: Mapping[int, int]) -> bool:
        """Return True if `consumed` was written before. Otherwise advance its high-water mark under `key`.

        `partition_marks` are the high-water marks that release 0.1 stored for all tenants together.
        """
        if consumed.source_header and not consumed.is_forwarded:
            return self._detect_source_repeat(key, consumed.source_header)
        origin = consumed.origin
        if origin.offset <= partition_marks.get(origin.partition, -1):
            return True
        if (marks := self._marks.get(key)) is None:
            stored = self._stored_marks.get(key)
            marks = self._marks[key] = _decode_marks(stored) if stored else {}
        offset, timestamp = marks.get(origin.partition, (-1, 0))
        # A lower offset with a later timestamp is from a topic that was recreated.
        if origin.offset <= offset and origin.log_append_time <= timestamp:
            return True
        marks[origin.partition] = origin.offset, max(origin.log_append_time, timestamp)
        return False

    def _detect_source_repeat(self, key: bytes, header: SourceHeader) -> bool:
        if (marks := self._source_marks.get(key)) is None:
            stored = self._stored_marks.get(key)
            marks = self._source_marks[key] = _decode_source_marks(stored) if stored else {}
        offsets = marks.setdefault(header.partition, {})
        if header.offset <= offsets.get(header.epoch, -1):
            return True
        offsets[header.epoch] = header.offset
        if len(offsets) > MAX_SOURCE_EPOCHS:
            del offsets[next(iter(offsets))]
        return False

    def encode_marks(self) -> dict[bytes, bytes]:
        return {
            key: msgspec.msgpack.encode(marks) for key, marks in (self._marks | self._source_marks).items()
        }
