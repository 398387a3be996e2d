"""Decodes one partition's fetched batches into records, in steps of bounded time and memory.

aiokafka's compiled parser decodes most batches. The streaming parser decodes batches that exceed
MAX_BUFFERED_BATCH_BYTES. It also decodes batches with a non-UTF-8 header name, because the compiled parser
rejects such names.
"""

import struct
from collections.abc import Iterator
from typing import Any

from aiokafka import ConsumerRecord, TopicPartition
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.record.default_records import DefaultRecordBase, DefaultRecordBatch
from aiokafka.record.memory_records import _MemoryRecordsPy

from tidings.kafka.decompression import decompress_chunks
from tidings.kafka.oversized import MAX_HEADER_COUNT, MAX_VALUE_BYTES, OversizedRecord
from tidings.kafka.record_stream import RecordStream

MAX_BUFFERED_BATCH_BYTES = 2 * 1024 * 1024
# The approximate size of the Python objects for one record and for one header.
RECORD_OVERHEAD_BYTES = 256
HEADER_OVERHEAD_BYTES = 128
NO_TIMESTAMP = -1  # Kafka's value for a record without a timestamp, for which aiokafka returns None

_HEADER_BYTES = DefaultRecordBase.HEADER_STRUCT.size
_LENGTH_OFFSET, _MAGIC_OFFSET = _MemoryRecordsPy.LENGTH_OFFSET, _MemoryRecordsPy.MAGIC_OFFSET
_CODEC_OFFSET = DefaultRecordBase.ATTRIBUTES_OFFSET + 1
_RECORD_COUNT_OFFSET = _HEADER_BYTES - 4


class _Batch:
    """An aiokafka batch with its encoded bytes.

    Iteration yields the whole batch as one record, without decompressing it. That record's `offset` is the
    batch's last offset.
    """

    def __init__(self, parsed: Any, encoded: memoryview) -> None:
        self.parsed, self.encoded = parsed, encoded

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parsed, name)

    def __next__(self) -> Any:
        return next(self.parsed)  # aiokafka reads a transaction marker this way

    def __iter__(self) -> Iterator[_Batch]:
        yield self

    @property
    def offset(self) -> int:
        return int(self.parsed.next_offset) - 1


class FetchedBatches(_MemoryRecordsPy):  # type: ignore[misc]
    def next_batch(self) -> _Batch:
        encoded = self._next_slice
        return _Batch(super().next_batch(), encoded)


class _CommittedBatches(PartitionRecords):  # type: ignore[misc]
    """Applies aiokafka's CRC check and transaction filter, but yields whole batches instead of records."""

    def _consumer_record(self, tp: TopicPartition, batch: _Batch) -> _Batch:
        return batch


class PartitionDecoder:
    """Replaces aiokafka's `PartitionRecords`, and takes its arguments. Deserializers are not applied."""

    def __init__(self, tp: TopicPartition, *arguments: Any) -> None:
        self._tp = tp
        self._batches = _CommittedBatches(tp, *arguments)
        self.next_fetch_offset: int = self._batches.next_fetch_offset
        self.cost_bytes = 0  # bytes decompressed so far, plus the overhead of each record and header
        self.needs_decompressor = False  # True if advancing `steps` will open a streaming decompressor
        self.is_streaming = False
        self.steps = self._decode_batches()  # yields a record, or None to return control to the caller

    def _decode_batches(self) -> Iterator[ConsumerRecord | None]:
        for batch in self._batches:
            if (buffered := self._buffer_batch(batch)) is None:
                yield from self._stream_records(batch)
            else:
                try:
                    yield from self._convert_records(buffered)
                except UnicodeDecodeError:
                    yield from self._stream_records(batch)
            self.next_fetch_offset = batch.next_offset
        self.next_fetch_offset = self._batches.next_fetch_offset

    def _decompress(self, batch: _Batch) -> Iterator[bytes]:
        codec = batch.encoded[_CODEC_OFFSET] & DefaultRecordBase.CODEC_MASK
        for chunk in decompress_chunks(codec, batch.encoded[_HEADER_BYTES:]):
            self.cost_bytes += len(chunk)
            yield chunk

    def _buffer_batch(self, batch: _Batch) -> Any:
        """Return `batch` for the compiled parser, or None if it exceeds MAX_BUFFERED_BATCH_BYTES."""
        encoded = batch.encoded
        if encoded[_MAGIC_OFFSET] < 2:  # the size limit does not apply to the format before Kafka 0.11
            return batch.parsed
        if not encoded[_CODEC_OFFSET] & DefaultRecordBase.CODEC_MASK:
            self.cost_bytes += len(encoded)
            return batch.parsed if len(encoded) <= MAX_BUFFERED_BATCH_BYTES else None
        buffer = bytearray(encoded[:_HEADER_BYTES])
        for chunk in self._decompress(batch):
            buffer += chunk
            if len(buffer) > MAX_BUFFERED_BATCH_BYTES:
                return None
        buffer[_CODEC_OFFSET] &= ~DefaultRecordBase.CODEC_MASK
        struct.pack_into(">i", buffer, _LENGTH_OFFSET, len(buffer) - _MemoryRecordsPy.LOG_OVERHEAD)
        return DefaultRecordBatch(buffer)

    def _convert_records(self, batch: Any) -> Iterator[ConsumerRecord]:
        topic, partition = self._tp
        for record in batch:
            if (offset := record.offset) < self.next_fetch_offset:
                continue
            key, value, headers = record.key, record.value, record.headers
            fields = (
                topic,
                partition,
                offset,
                NO_TIMESTAMP if (timestamp := record.timestamp) is None else timestamp,
                record.timestamp_type,
                key,
                value,
                None,
                -1 if key is None else len(key),
                -1 if value is None else len(value),
            )
            self.cost_bytes += RECORD_OVERHEAD_BYTES + HEADER_OVERHEAD_BYTES * len(headers)
            self.next_fetch_offset = offset + 1
            if len(headers) > MAX_HEADER_COUNT:
                yield OversizedRecord(*fields, (), len(headers))
            else:
                yield ConsumerRecord(*fields, tuple(headers))

    def _stream_records(self, batch: _Batch) -> Iterator[ConsumerRecord | None]:
        self.needs_decompressor = True
        yield None
        self.needs_decompressor, self.is_streaming = False, True
        stream = RecordStream(self._decompress(batch))
        has_append_time = batch.timestamp_type == DefaultRecordBase.LOG_APPEND_TIME
        for _ in range(int.from_bytes(batch.encoded[_RECORD_COUNT_OFFSET:_HEADER_BYTES])):
            record = yield from stream.read_record()
            self.cost_bytes += RECORD_OVERHEAD_BYTES + HEADER_OVERHEAD_BYTES * len(record.headers)
            if (offset := batch.base_offset + record.offset_delta) < self.next_fetch_offset:
                yield None
                continue
            fields = (
                *self._tp,
                offset,
                batch.max_timestamp if has_append_time else batch.first_timestamp + record.timestamp_delta,
                batch.timestamp_type,
                record.key,
                record.value,
                None,
                record.key_size,
                record.value_size,
                record.headers,
            )
            self.next_fetch_offset = offset + 1
            if record.value_size > MAX_VALUE_BYTES or record.header_count > MAX_HEADER_COUNT:
                yield OversizedRecord(*fields, record.header_count)
            else:
                yield ConsumerRecord(*fields)
        self.is_streaming = False
