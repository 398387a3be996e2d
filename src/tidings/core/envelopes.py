"""A record's size limit, and the envelopes that connectors and serializers put around its JSON object."""

import codecs
import re

from tidings.core.errors import InvalidRecordError
from tidings.core.json_text import MAX_DEPTH, MEMBERS_DECODER, STRING_DECODER, decode_json, exceeds_max_depth

MAX_RECORD_BYTES = 256 * 1024
MAX_RECORDS = 1000  # the maximum number of records in one HTTP request
MAX_ENVELOPE_COUNT = 4
CONNECT_MEMBERS = frozenset({"schema", "payload"})  # the members of a Kafka Connect envelope

# Maps a magic byte to its header length. A 4-byte schema id or a 16-byte schema GUID follows the magic byte.
_REGISTRY_HEADER_BYTES = {b"\x00": 5, b"\x01": 17}
# Matches the start of a JSON object that was encoded as a JSON string one or more times.
_OBJECT_IN_STRING = re.compile(rb'\s*+"(?:\s|\\++[nrt"])*+\{')
_OBJECT = re.compile(rb'\s*+\{\s*+["}]')


def unwrap_record(value: bytes) -> bytes:
    """Check a record's size, encoding and depth, and return it without envelopes."""
    if len(value) > MAX_RECORD_BYTES:
        raise InvalidRecordError(
            "RECORD_TOO_LARGE", f"The record is {len(value)} bytes; the limit is 256 KiB."
        )
    for _ in range(MAX_ENVELOPE_COUNT + 1):
        if value[:1] in _REGISTRY_HEADER_BYTES:
            value = _extract_registry_payload(value)
        value = _validate_and_strip_bom(value)
        if (payload := _extract_payload(value)) is None:
            return value
        value = payload
    raise InvalidRecordError(
        "INVALID_RECORD", f"The record is inside more than {MAX_ENVELOPE_COUNT} envelopes."
    )


def strip_registry_header(value: bytes) -> bytes:
    """Return `value` without its schema registry header, if any. Performs no validation."""
    return value[_REGISTRY_HEADER_BYTES.get(value[:1], 0) :]


def _extract_registry_payload(value: bytes) -> bytes:
    """Return the bytes after the schema registry header.

    The bytes must start like a JSON object, or like a JSON string that contains an object. Raises
    InvalidRecordError for any other bytes.
    """
    payload = strip_registry_header(value)
    if _OBJECT.match(payload) or _OBJECT_IN_STRING.match(payload):
        return payload
    raise InvalidRecordError(
        "INVALID_JSON",
        "The record has a schema registry header, but no JSON object follows it."
        " Avro and Protobuf are not supported on this topic; use a JSON serializer.",
    )


def _validate_and_strip_bom(value: bytes) -> bytes:
    """Check the encoding and depth of `value`, and return it without a byte order mark."""
    if not value.isascii():
        value = value.removeprefix(codecs.BOM_UTF8)
        try:
            value.decode()
        except UnicodeDecodeError as error:
            raise InvalidRecordError(
                "INVALID_JSON", f"The record is not UTF-8 at byte {error.start}."
            ) from None
    if exceeds_max_depth(value):
        raise InvalidRecordError("RECORD_TOO_DEEP", f"The record nests deeper than {MAX_DEPTH} levels.")
    return value


def _extract_payload(value: bytes) -> bytes | None:
    """Return the content of `value`'s outermost envelope, or None if `value` has no envelope.

    The envelope is either a JSON string that contains an object, or a Kafka Connect envelope.
    """
    if value[:1] != b"{" and _OBJECT_IN_STRING.match(value):
        return decode_json(STRING_DECODER, value).encode()
    if b'"payload"' in value and (members := decode_json(MEMBERS_DECODER, value)).keys() == CONNECT_MEMBERS:
        payload = bytes(members["payload"])
        # An outbox table's JSON column arrives as a string unless the connector is configured to expand it.
        return decode_json(STRING_DECODER, payload).encode() if payload.startswith(b'"') else payload
    return None
