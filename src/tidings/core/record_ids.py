"""Extracts ids from a rejected record, even if its JSON is invalid or truncated.

`tidings trace` and `tidings erase` use these ids to find the record.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from tidings.core.config import OWNER_TYPES, format_owner
from tidings.core.envelopes import CONNECT_MEMBERS, MAX_ENVELOPE_COUNT, strip_registry_header
from tidings.core.json_text import STRING_DECODER, STRING_PATTERN, find_value_end
from tidings.core.records import MAX_ID_BYTES, decode_binary_id, is_id, normalize_member_name

MAX_SCANNED_MEMBERS = 1000
# `_find_deep_value_end` reads at most this many brackets. It is called at most once per object, for the
# first value whose end `find_value_end` does not find.
MAX_SCANNED_BRACKETS = 20_000

_MEMBER_NAME = re.compile(rb"\s*+[{,]\s*+(%b)\s*+:\s*+" % STRING_PATTERN, re.DOTALL)
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%b)*+(?:(?P<opening>[\[{])|[\]}])' % STRING_PATTERN, re.DOTALL)
_ID_DECODER: msgspec.json.Decoder[str | int] = msgspec.json.Decoder(str | int)
OWNER_AND_SUBJECT_MEMBERS = "projectId", "organizationId", "enterpriseId", "paymentId", "key"
_ID_MEMBERS = {normalize_member_name(name): name for name in (*OWNER_AND_SUBJECT_MEMBERS, "id", "uid")}


def extract_record_ids(
    value: bytes, header_id: str | None = None, key: bytes | None = None
) -> tuple[str | None, str | None, str | None]:
    """Return (owner, subject, record id) for the record `value`.

    If `value` has no subject, the Kafka `key` is used. If `value` has no record id, `header_id` is used.
    """
    ids: dict[str, str] = {}
    for member_name, member_value in _read_unwrapped_members(value).items():
        name = _ID_MEMBERS.get(normalize_member_name(member_name))
        if name and (name == member_name or name not in ids) and (id_ := _decode_id(member_value)):
            ids[name] = id_
    owners = (format_owner(type_, ids[f"{type_}Id"]) for type_ in OWNER_TYPES if f"{type_}Id" in ids)
    # Kafka Connect's JSON converter writes a key as a JSON string.
    key_text = (_decode_id(key) or decode_binary_id(key)) if key and len(key) <= MAX_ID_BYTES + 2 else None
    return (
        next(owners, None),
        _get_first_id(ids.get("paymentId"), ids.get("key"), key_text),
        _get_first_id(ids.get("id"), ids.get("uid"), header_id),
    )


def _get_first_id(*candidates: str | None) -> str | None:
    return next((candidate for candidate in candidates if candidate and is_id(candidate)), None)


def _decode_id(value: bytes) -> str | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return _get_first_id(str(_ID_DECODER.decode(value)))
    return None


def _read_unwrapped_members(value: bytes) -> dict[str, bytes]:
    value = strip_registry_header(value)
    for _ in range(MAX_ENVELOPE_COUNT + 1):
        value = value.removeprefix(codecs.BOM_UTF8)
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            value = STRING_DECODER.decode(value).encode()
        members = dict(islice(_scan_members(value), MAX_SCANNED_MEMBERS))
        if members.keys() != CONNECT_MEMBERS:
            return members
        value = members["payload"]
    return {}


def _scan_members(text: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the name and raw value of each top-level member of the object in `text`.

    If the end of a value is not found, the rest of `text` is yielded as that value, and the scan stops.
    """
    offset, has_deep_value = 0, False
    while match := _MEMBER_NAME.match(text, offset):
        end = find_value_end(text, match.end(), len(text))
        if end is None and not has_deep_value:
            end, has_deep_value = _find_deep_value_end(text, match.end()), True
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield STRING_DECODER.decode(match[1]), text[match.end() : end]
        if end is None:
            return
        offset = end


def _find_deep_value_end(text: bytes, offset: int) -> int | None:
    """Return the end offset of a value nested deeper than MAX_DEPTH, or None if no end is found."""
    depth = 0
    for _ in range(MAX_SCANNED_BRACKETS):
        if not (match := _NEXT_BRACKET.match(text, offset)):
            break
        offset, depth = match.end(), depth + (1 if match["opening"] else -1)
        if depth <= 0:
            return offset
    return None
