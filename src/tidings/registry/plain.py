"""Decodes the keys, values and headers that have no schema."""

import re
from base64 import b64encode

import msgspec
from msgspec import Raw

from tidings.core.errors import InvalidRecordError
from tidings.core.json_text import CONTROL_CHARACTER, MAX_DEPTH, decode_json, exceeds_max_depth
from tidings.registry.connect import ENVELOPE_PREFIX, restore_decimals

# Printable ASCII that needs no escape in a JSON string, and cannot be a JSON object, array or string.
_match_simple_key = re.compile(rb'[^"\\{\[\x00-\x1f\x7f-\xff]*+').fullmatch
_RAW_DECODER = msgspec.json.Decoder(Raw)
_encode = msgspec.json.Encoder().encode


def create_depth_error() -> InvalidRecordError:
    return InvalidRecordError("RECORD_TOO_DEEP", f"The record is nested deeper than {MAX_DEPTH} levels.")


def validate_json(payload: bytes) -> Raw:
    """Return `payload` unchanged. Raises `InvalidRecordError` unless it is JSON in UTF-8."""
    if exceeds_max_depth(payload):
        raise create_depth_error()
    if not payload.isascii():
        try:
            payload.decode()
        except UnicodeDecodeError:
            raise InvalidRecordError("INVALID_JSON", "The record is not JSON. It is not UTF-8.") from None
    return decode_json(_RAW_DECODER, payload)


def decode_plain_json(payload: bytes) -> Raw:
    """As `validate_json`, but the decimals in a Kafka Connect envelope become numbers."""
    document = validate_json(payload)
    return restore_decimals(document) if payload.startswith(ENVELOPE_PREFIX) else document


def decode_plain_key(key: bytes) -> Raw:
    """Return `key` as JSON. A JSON object, array or string is kept. Any other key becomes a JSON string."""
    if _match_simple_key(key):
        return Raw(b'"%b"' % key)
    if key.startswith((b"{", b"[", b'"')):
        try:
            return decode_plain_json(key)
        except InvalidRecordError:
            pass
    return Raw(_encode(decode_text(key)))


def decode_text(data: bytes) -> str:
    """Return `data` as text if it is UTF-8 without control characters, and as base64 otherwise."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return b64encode(data).decode()
    return text if text.isprintable() or not CONTROL_CHARACTER.search(text) else b64encode(data).decode()
