"""Formats a rejected record as one line of JSON Lines."""

import codecs
import re

import msgspec

from tidings.core.envelopes import MAX_RECORD_BYTES, unwrap_record
from tidings.core.errors import InvalidRecordError
from tidings.core.json_text import MEMBERS_DECODER, has_member

# In valid JSON, a line break can only be whitespace between tokens.
_LINE_BREAK = re.compile(rb"[\r\n][ \t\r\n]*")


def format_export_line(value: bytes, id_member: str, record_id: str | None) -> bytes:
    """Return the record `value` without its envelopes, as one line that ends in a line feed.

    If `value` has no `id_member`, `record_id` is added, because that id came from a Kafka header. Member
    values keep their bytes, except for line breaks. If `value` is not a JSON object, the line is an object
    with `value` in `unparsed`, or in `unparsedBase64` if `value` is not text. Such a line is rejected if it
    is published again.
    """
    id_members = {id_member: record_id} if record_id else {}
    try:
        # `unwrap_record` raises an error for an oversized record, so such a record keeps its envelopes.
        text = unwrap_record(value) if len(value) <= MAX_RECORD_BYTES else value.removeprefix(codecs.BOM_UTF8)
        text.decode()
        members = MEMBERS_DECODER.decode(text)
    except InvalidRecordError, msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return msgspec.json.encode(id_members | _describe_unparsed(value)) + b"\n"
    if id_members and not has_member(members, id_member):
        text = msgspec.json.encode({**id_members, **members, **id_members})
    return _LINE_BREAK.sub(b"", text).strip() + b"\n"


def _describe_unparsed(value: bytes) -> dict[str, str | bytes]:
    try:
        return {"unparsed": value.decode()}
    except UnicodeDecodeError:
        return {"unparsedBase64": value}
