"""The Kafka header that a source adds to each record that it maps from an external topic.

The header tells the sequencer the topic, partition and offset of the original record.
"""

import re
from typing import Annotated, NamedTuple
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from tidings.core.json_text import sanitize_text

SOURCE_HEADER = "tidings-source"

_POSITION_PATTERN = re.compile(r"([^/]*)/(.*)/(\d{1,19}):(\d{1,19})")
_Integer = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Rejection(Struct, array_like=True, gc=False):
    """Why a source could not map a record. `owner` and `subject` let an erasure find the rejected record."""

    code: str
    message: str
    owner: str | None = None
    subject: str | None = None


class SourcePosition(NamedTuple):
    source: str
    topic: str
    partition: int
    offset: int

    @classmethod
    def parse(cls, text: str | None) -> SourcePosition | None:
        """The inverse of `format`. Returns None for any other `text`."""
        match = _POSITION_PATTERN.fullmatch(text or "")
        return cls(match[1], match[2], int(match[3]), int(match[4])) if match else None

    def format(self) -> str:
        return f"{self.source}/{self.topic}/{self.partition}:{self.offset}"


class SourceHeader(Struct, array_like=True, gc=False):
    source: Annotated[str, Meta(max_length=255)]
    topic: str
    partition: _Integer
    offset: _Integer
    epoch: _Integer  # see `source_offsets.compute_epoch`
    # The CRC-32 of the record's value. A mismatch shows that a tool has copied the header to another record.
    checksum: _Integer
    rejection: Rejection | None = None

    def get_position(self) -> SourcePosition:
        """Return the position. Sanitizes `source` and `topic`, because any producer can set the header."""
        return SourcePosition(
            sanitize_text(self.source), sanitize_text(self.topic), self.partition, self.offset
        )


encode_source_header = msgspec.json.Encoder().encode
_decode_header = msgspec.json.Decoder(SourceHeader).decode


def decode_source_header(header: bytes, value: bytes) -> SourceHeader | None:
    """Return the decoded `header`, or None if it is invalid or does not belong to the record `value`."""
    try:
        decoded = _decode_header(header)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return None
    return decoded if decoded.checksum == crc32(value) else None
