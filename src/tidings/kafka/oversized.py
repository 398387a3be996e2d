"""The limits on one Kafka record. If a record exceeds a limit, the reader gets a placeholder instead."""

from dataclasses import dataclass

from aiokafka import ConsumerRecord

from tidings.core.envelopes import MAX_RECORD_BYTES
from tidings.core.errors import InvalidRecordError

# This limit equals the topics' max.message.bytes. A value can exceed it only if the producer compressed it.
MAX_VALUE_BYTES = 4 * 1024 * 1024
VALUE_PREFIX_BYTES = 1024 * 1024  # a value over MAX_VALUE_BYTES is truncated to this length
MAX_HEADER_COUNT = 10_000


@dataclass
class OversizedRecord(ConsumerRecord):  # type: ignore[misc]
    """A record with a truncated value, or with its headers dropped.

    `serialized_value_size` and `header_count` describe the original record.
    """

    header_count: int


def check_record_size(record: object) -> None:
    """Raise InvalidRecordError if `record` exceeded MAX_VALUE_BYTES or MAX_HEADER_COUNT."""
    if not isinstance(record, OversizedRecord):
        return
    if record.header_count > MAX_HEADER_COUNT:
        message = f"The record has {record.header_count} headers; the limit is {MAX_HEADER_COUNT}."
    else:
        size = record.serialized_value_size
        message = f"The record is {size} bytes; the limit is {MAX_RECORD_BYTES // 1024} KiB."
    raise InvalidRecordError("RECORD_TOO_LARGE", message)
