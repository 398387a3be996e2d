"""Decodes JSON, and finds the end of a value without decoding. Decoding errors become InvalidRecordError."""

import re
from functools import cache
from itertools import accumulate

import msgspec
from msgspec import Raw

from tidings.core.errors import InvalidRecordError

MAX_DEPTH = 64

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
JSON_NULL = Raw(b"null")
MEMBERS_DECODER = msgspec.json.Decoder(dict[str, Raw])
STRING_DECODER = msgspec.json.Decoder(str)
STRING_PATTERN = rb'"(?:[^"\\]++|\\.)*+"'

_STRING = re.compile(STRING_PATTERN + b"?", re.DOTALL)
_DEPTH_CHANGES = {ord("{"): 1, ord("["): 1, ord("}"): -1, ord("]"): -1}
_NOT_BRACKETS = bytes(set(range(256)) - set(_DEPTH_CHANGES))
_NON_FINITE_NUMBER = re.compile(rb"[:,\[]\s*+([-+]?(?:nan|inf|infinity))\s*+[,\]}]", re.IGNORECASE)


def sanitize_text(text: str, limit: int = 300) -> str:
    """Return untrusted `text` truncated to `limit` characters, with control characters replaced by `?`."""
    return CONTROL_CHARACTER.sub("?", text[:limit])


def decode_json[R](decoder: msgspec.json.Decoder[R], value: bytes | Raw) -> R:
    try:
        return decoder.decode(value)
    except msgspec.ValidationError as error:
        raise InvalidRecordError("INVALID_RECORD", f"{sanitize_text(str(error))}.") from None
    except msgspec.DecodeError as error:
        cause = describe_non_finite_number(bytes(value)) or error
        raise InvalidRecordError("INVALID_JSON", f"The record is not JSON. {cause}.") from None


def describe_non_finite_number(value: bytes) -> str | None:
    """Return an explanation if `value` contains NaN or Infinity, which some encoders write by default."""
    if match := _NON_FINITE_NUMBER.search(_STRING.sub(b'""', value)):
        return f"It contains `{match[1].decode()}`, which JSON does not allow; send null or a string"
    return None


def has_member(members: dict[str, Raw], name: str) -> bool:
    """Return True if `name` is present and not null. An outbox writes null for a column with no value."""
    return members.get(name, JSON_NULL) != JSON_NULL


def exceeds_max_depth(value: bytes, max_depth: int = MAX_DEPTH) -> bool:
    if value.count(b"{") + value.count(b"[") <= max_depth:
        return False
    brackets = _STRING.sub(b"", value).translate(None, _NOT_BRACKETS)
    return any(depth > max_depth for depth in accumulate(map(_DEPTH_CHANGES.__getitem__, brackets)))


def find_value_end(text: bytes, start: int, end: int) -> int | None:
    """Return the end offset of the JSON value that begins at `text[start]`.

    Returns None if no value begins at `start`, if a string, array or object is unterminated at `end`, or if
    the value is nested deeper than MAX_DEPTH. Only quotes and brackets are interpreted, so the value is not
    necessarily valid JSON.
    """
    match = _compile_value_pattern().match(text, start, end)
    return match.end() if match else None


@cache
def _compile_value_pattern() -> re.Pattern[bytes]:
    """Compile a pattern that matches one JSON value of up to MAX_DEPTH levels.

    Every repetition is possessive, so matching takes linear time.
    """
    container = rb"(?!)"
    for _ in range(MAX_DEPTH):
        container = rb'[\[{](?:[^"\[\]{}]++|%b|%b)*+[\]}]' % (STRING_PATTERN, container)
    return re.compile(rb'%b|%b|[^\s,"\[\]{}]++' % (container, STRING_PATTERN), re.DOTALL)
