"""A streaming parser of Kafka's record format (magic 2). The parser uses bounded memory for any input.

The generators yield None whenever a byte string crosses a chunk boundary, so the caller can suspend parsing.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from aiokafka.errors import CorruptRecordException

from tidings.kafka.oversized import MAX_HEADER_COUNT, MAX_VALUE_BYTES, VALUE_PREFIX_BYTES

# Keys, header names and header values are truncated to this length. Every valid id is shorter.
MAX_KEY_OR_HEADER_BYTES = 1024


class DecodedRecord(NamedTuple):
    offset_delta: int
    timestamp_delta: int
    key: bytes | None
    key_size: int
    value: bytes | None
    value_size: int
    headers: tuple[tuple[str, bytes | None], ...]  # empty if header_count exceeds MAX_HEADER_COUNT
    header_count: int


class RecordStream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = b""
        self._chunk_start = 0  # the position of `_chunk` in the stream
        self._chunk_offset = 0  # the index of the next unread byte in `_chunk`

    def read_record(self) -> Generator[None, None, DecodedRecord]:
        record_size = self._read_varint()
        record_end = self._chunk_start + self._chunk_offset + record_size
        self._read_varint()  # attributes, which are unused and zero
        timestamp_delta, offset_delta = self._read_varint(), self._read_varint()
        key_size = self._read_varint()
        key = yield from self._read_prefix(key_size, MAX_KEY_OR_HEADER_BYTES)
        value_size = self._read_varint()
        value_limit = VALUE_PREFIX_BYTES if value_size > MAX_VALUE_BYTES else value_size
        value = yield from self._read_prefix(value_size, value_limit)
        header_count, headers = self._read_varint(), []
        for _ in range(header_count if header_count <= MAX_HEADER_COUNT else 0):
            name = yield from self._read_prefix(self._read_varint(), MAX_KEY_OR_HEADER_BYTES)
            header_value = yield from self._read_prefix(self._read_varint(), MAX_KEY_OR_HEADER_BYTES)
            headers.append(((name or b"").decode(errors="replace"), header_value))
        yield from self._read_prefix(record_end - self._chunk_start - self._chunk_offset, 0)
        return DecodedRecord(
            offset_delta, timestamp_delta, key, key_size, value, value_size, tuple(headers), header_count
        )

    def _read_prefix(self, size: int, limit: int) -> Generator[None, None, bytes | None]:
        """Consume `size` bytes and return the first `limit` of them. A negative `size` encodes null."""
        if size < 0:
            return None
        parts = []
        while True:
            count = min(size, len(self._chunk) - self._chunk_offset)
            if limit > 0:
                parts.append(self._chunk[self._chunk_offset : self._chunk_offset + min(count, limit)])
            self._chunk_offset += count
            size, limit = size - count, limit - count
            if not size:
                return b"".join(parts)
            self._load_chunk()
            yield None

    def _read_varint(self) -> int:
        encoded = 0
        for shift in range(0, 70, 7):
            if self._chunk_offset == len(self._chunk):
                self._load_chunk()
            byte = self._chunk[self._chunk_offset]
            self._chunk_offset += 1
            encoded |= (byte & 0x7F) << shift
            if byte < 0x80:
                return (encoded >> 1) ^ -(encoded & 1)
        raise CorruptRecordException("A varint is longer than 10 bytes.")

    def _load_chunk(self) -> None:
        self._chunk_start += len(self._chunk)
        self._chunk, self._chunk_offset = next(self._chunks, b""), 0
        if not self._chunk:
            raise CorruptRecordException("The batch ends inside a record.")
