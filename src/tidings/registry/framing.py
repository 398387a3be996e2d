"""Confluent's wire format: a schema id in front of a key or value, or in a header.

A schema id is kept as the bytes that were written: 0x00 and a 4-byte integer, or 0x01 and a 16-byte GUID.
"""

from collections.abc import Iterable
from uuid import UUID

from msgspec import Struct

from tidings.core.errors import InvalidRecordError

KEY_HEADER, VALUE_HEADER = "__key_schema_id", "__value_schema_id"
# Registries assign ids sequentially from 1. A prefix with an id above this limit is almost certainly binary
# data and not a schema id.
MAX_PLAUSIBLE_ID = 2**24 - 1

_ID_SIZES = {0: 5, 1: 17}  # magic byte -> the size of the schema id in bytes, including the magic byte


class Frame(Struct, gc=False):
    schema_id: bytes
    body: bytes  # the payload; for Protobuf, the message indexes and then the payload
    is_in_header: bool


def parse_frame(data: bytes, headers: Iterable[tuple[str, bytes | None]], header_name: str) -> Frame | None:
    """Return the frame of the key or value `data`, or None if it has no schema id.

    The last header named `header_name` takes precedence over a prefix. Raises `InvalidRecordError` if that
    header holds no schema id.
    """
    header = None
    for name, value in headers:
        if name == header_name:
            header = value
    prefix = data if header is None else header
    size = _ID_SIZES.get(prefix[0]) if prefix else None
    if size and len(prefix) >= size:
        if header is None:
            return Frame(data[:size], data[size:], False)
        return Frame(header[:size], header[size:] + data, True)
    if header is None:
        return None
    raise InvalidRecordError("INVALID_RECORD", f"The header {header_name} does not hold a schema id.")


def is_guid(schema_id: bytes) -> bool:
    return schema_id[0] == 1


def is_plausible_id(schema_id: bytes) -> bool:
    return is_guid(schema_id) or 0 < int.from_bytes(schema_id) <= MAX_PLAUSIBLE_ID


def format_schema_id(schema_id: bytes) -> str:
    return str(UUID(bytes=schema_id[1:]) if is_guid(schema_id) else int.from_bytes(schema_id))


def is_key_subject(subject: str, topic: str) -> bool:
    """Return True if a schema under `subject` may describe the keys of `topic`.

    TopicNameStrategy names the subject `<topic>-key`. A mirror may add a prefix to the topic's name, so only
    the end of `topic` is compared. RecordNameStrategy and TopicRecordNameStrategy add neither `-key` nor
    `-value`, so a subject without those suffixes is accepted.
    """
    if subject.endswith("-key"):
        return topic.endswith(subject.removesuffix("-key").rpartition(":")[2])  # drops the schema context
    return not subject.endswith("-value")
