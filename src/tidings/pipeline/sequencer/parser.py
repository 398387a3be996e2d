"""Parses a consumed record: its origin, its validity and its target partition."""

import re
from typing import Any
from zlib import crc32

import structlog
from msgspec import Struct

from tidings.core.envelopes import unwrap_record
from tidings.core.errors import InvalidRecordError
from tidings.core.events import KafkaPosition, Reject
from tidings.core.ids import hash_parts
from tidings.core.json_text import sanitize_text
from tidings.core.key_releases import RELEASE_RECORD_PREFIX, parse_release_batch
from tidings.core.kind import Kind
from tidings.core.record_ids import extract_record_ids
from tidings.core.records import ParsedRecord, RecordOrigin, decode_binary_id
from tidings.core.source_header import SOURCE_HEADER, SourceHeader, decode_source_header
from tidings.kafka.buffered_producer import INTERNAL_HEADER, Headers
from tidings.kafka.oversized import check_record_size
from tidings.kafka.reader import Record
from tidings.kafka.topology import get_partition
from tidings.telemetry import tracing

FORWARDED_FROM_HEADER = "tidings-origin"
_FORWARDED_FROM_PATTERN = re.compile(rb"(\d{1,9}):(\d{1,18}):(\d{1,14}):(.*)")
# The checksum covers FORWARDED_FROM_HEADER, the `id` header, the value and the partition. A mismatch shows
# that an external tool has copied FORWARDED_FROM_HEADER to another record.
CHECKSUM_HEADER = "tidings-checksum"
# Marks a possible duplicate: a previous owner of the origin partition might have forwarded the record too.
REPROCESSED_HEADER = "tidings-replay"
_COPIED_HEADERS = ("id", INTERNAL_HEADER, SOURCE_HEADER)
# Keys and headers are truncated to this size, because a decompressed record can have any size.
MAX_LABEL_BYTES = 1024
MAX_REJECT_VALUE_BYTES = 1024 * 1024  # limits a reject's value; a decompressed record can have any size
MAX_REJECT_MESSAGE_LENGTH = 1000
COST_UNIT_BYTES = 4096  # a record costs 1, plus 1 per COST_UNIT_BYTES of its value
# The highest valid record timestamp. If a producer auto-created the topic, the topic uses CreateTime and its
# timestamps are arbitrary.
_MAX_TIMESTAMP_MS = 99_999_999_999_999

log = structlog.get_logger()


class ConsumedRecord(Struct, gc=False):
    kind: Kind
    record: Record
    value: bytes
    origin: RecordOrigin
    is_forwarded: bool
    source_header: SourceHeader | None  # set if a source mapped the record
    parsed: ParsedRecord[Any] | InvalidRecordError
    target_partition: int  # the partition in which the sequencer must process this record
    # The key of the stream's state. None if the record is invalid, has no stream or must be forwarded.
    state_key: bytes | None = None

    def build_forwarding_headers(self, may_be_repeated: bool) -> Headers:
        record = self.record
        forwarded_from = (
            f"{record.partition}:{record.offset}:{self.origin.log_append_time}:{record.topic}".encode()
        )
        copied_headers = [
            (name, (value or b"")[:MAX_LABEL_BYTES])
            for name, value in dict(record.headers).items()
            if name in _COPIED_HEADERS or name in tracing.propagated_headers
        ]
        checksum = _compute_checksum(
            forwarded_from, self.target_partition, dict(copied_headers).get("id"), self.value
        )
        headers = [*copied_headers, (FORWARDED_FROM_HEADER, forwarded_from), (CHECKSUM_HEADER, checksum)]
        return [*headers, (REPROCESSED_HEADER, b"")] if may_be_repeated else headers

    def may_be_repeated(self) -> bool:
        """Return True if the engine itself may have written this record twice."""
        if self.is_forwarded:
            return REPROCESSED_HEADER in dict(self.record.headers)
        return self.source_header is not None

    def extract_ids(self) -> tuple[str | None, str | None, str | None]:
        """Return the owner, subject and record id. For an invalid record, each unreadable value is None."""
        if isinstance(parsed := self.parsed, ParsedRecord):
            return parsed.owner, parsed.subject, parsed.id
        owner, subject, record_id = extract_record_ids(self.value, self.origin.header_id, self.record.key)
        if self.source_header and (rejection := self.source_header.rejection):
            owner = sanitize_text(rejection.owner) if rejection.owner else owner
            subject = sanitize_text(rejection.subject) if rejection.subject else subject
        return owner, subject, record_id

    def build_reject(self, error: InvalidRecordError) -> Reject:
        position = KafkaPosition(self.record.topic, self.origin.partition, self.origin.offset)
        source_position = self.source_header.get_position() if self.source_header else None
        return Reject(
            topic=(source_position or position).topic,
            partition=(source_position or position).partition,
            offset=(source_position or position).offset,
            code=error.code,
            message=error.message,
            value_base64=self.value[:MAX_REJECT_VALUE_BYTES],
            source=source_position.source if source_position else None,
            input=position if source_position else None,
        )


def _compute_checksum(forwarded_from: bytes, partition: int, header_id: bytes | None, value: bytes) -> bytes:
    return b"%08x" % crc32(value, crc32(b"%b %d %b " % (forwarded_from, partition, header_id or b"")))


def get_record_coordinates(record: Record) -> tuple[int, int, int]:
    """Return the partition, offset and timestamp of `record` itself, even if it was forwarded.

    A timestamp that is negative or above _MAX_TIMESTAMP_MS is returned as 0.
    """
    return (
        record.partition,
        record.offset,
        record.timestamp if 0 <= record.timestamp <= _MAX_TIMESTAMP_MS else 0,
    )


def _parse_forwarded_from(record: Record, headers: dict[str, bytes | None]) -> tuple[int, int, int] | None:
    """Return the original partition, offset and timestamp of `record`, or None if it was not forwarded."""
    forwarded_from = _FORWARDED_FROM_PATTERN.fullmatch(headers.get(FORWARDED_FROM_HEADER) or b"")
    # Ignore a header that names another topic, because the record was then copied from another installation.
    if forwarded_from is None or forwarded_from[4] != record.topic.encode():
        return None
    checksum = _compute_checksum(forwarded_from[0], record.partition, headers.get("id"), record.value or b"")
    if headers.get(CHECKSUM_HEADER, checksum) != checksum:  # earlier releases forwarded without a checksum
        return None
    return int(forwarded_from[1]), int(forwarded_from[2]), int(forwarded_from[3])


def find_forwarded_origin(record: Record) -> RecordOrigin | None:
    """Return the origin of `record`, or None if no sequencer forwarded `record`."""
    origin, is_forwarded, _ = _parse_headers(record, record.value or b"")
    return origin if is_forwarded else None


def _parse_headers(record: Record, value: bytes) -> tuple[RecordOrigin, bool, SourceHeader | None]:
    """Return the origin of `record`, whether a sequencer forwarded `record`, and its source header."""
    if not record.headers:
        return RecordOrigin(*get_record_coordinates(record)), False, None
    headers = dict(record.headers)
    forwarded_from = _parse_forwarded_from(record, headers) if FORWARDED_FROM_HEADER in headers else None
    source_header = decode_source_header(data, value) if (data := headers.get(SOURCE_HEADER)) else None
    header_id = headers.get("id")
    id_ = decode_binary_id(header_id[:MAX_LABEL_BYTES]) if header_id else None
    coordinates, is_internal = get_record_coordinates(record), INTERNAL_HEADER in headers
    if forwarded_from:
        return RecordOrigin(*forwarded_from, id_, is_internal, coordinates), True, source_header
    return RecordOrigin(*coordinates, id_, is_internal), False, source_header


def to_invalid_record_error(error: Exception) -> InvalidRecordError:
    """Convert `error` to the reason for rejecting a record. MemoryError is re-raised.

    An unexpected exception in a kind's rules is also converted. If that exception propagated, it would recur
    after every restart and block the partition.
    """
    if isinstance(error, InvalidRecordError):
        return error
    if isinstance(error, MemoryError):
        raise error
    log.error("unexpected error while processing a record", exc_info=error)
    return InvalidRecordError(
        "INTERNAL", "An internal error occurred on this record. The sequencer's log has the details."
    )


def parse_consumed_record(kind: Kind, record: Record, value: bytes, partition_count: int) -> ConsumedRecord:
    origin, is_forwarded, source_header = _parse_headers(record, value)
    try:
        if source_header and (rejection := source_header.rejection):
            message = sanitize_text(rejection.message, MAX_REJECT_MESSAGE_LENGTH)
            raise InvalidRecordError(sanitize_text(rejection.code), message)
        check_record_size(record)
        parsed: ParsedRecord[Any] = (
            parse_release_batch(kind.name, value)
            if origin.internal and value.startswith(RELEASE_RECORD_PREFIX)
            else kind.parse_record(unwrap_record(value), origin)
        )
    except Exception as error:
        return ConsumedRecord(
            kind,
            record,
            value,
            origin,
            is_forwarded,
            source_header,
            to_invalid_record_error(error),
            record.partition,
        )
    if parsed.stream is None:
        return ConsumedRecord(
            kind, record, value, origin, is_forwarded, source_header, parsed, record.partition
        )
    # Kafka clients hash keys differently, so the producer's choice of partition cannot be relied on.
    target_partition = get_partition(parsed.stream, partition_count)
    state_key = (
        hash_parts(kind.name, parsed.owner, parsed.stream) if target_partition == record.partition else None
    )
    return ConsumedRecord(
        kind, record, value, origin, is_forwarded, source_header, parsed, target_partition, state_key
    )
