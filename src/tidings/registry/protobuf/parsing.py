"""Parses a Protobuf payload in bounded memory.

The parser allocates a slot for every field of every message, but an empty message takes only two bytes of
payload. So a payload whose worst-case allocation exceeds MAX_ALLOCATION_BYTES is scanned before parsing. The
scan rejects the payload if the cost of its nested messages exceeds `Cursor.budget`.
"""

from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from tidings.registry.cursor import VALUE_COST, Cursor, PayloadError

MAX_ALLOCATION_BYTES = 64 * 1024 * 1024
_SLOT_BYTES = 16
_VARINT, _FIXED64, _LENGTH_DELIMITED, _START_GROUP, _END_GROUP, _FIXED32 = range(6)  # the wire types


class MessageParser:
    def __init__(self) -> None:
        self._types: dict[Descriptor, tuple[Any, int]] = {}  # (message_class, max_unscanned_bytes)

    def parse_message(self, descriptor: Descriptor, payload: bytes) -> Any:
        if descriptor not in self._types:
            message_bytes = _SLOT_BYTES * (_find_max_field_count(descriptor) + 2)
            self._types[descriptor] = GetMessageClass(descriptor), 2 * MAX_ALLOCATION_BYTES // message_bytes
        message_class, max_unscanned_bytes = self._types[descriptor]
        if len(payload) > max_unscanned_bytes:
            _check_parse_budget(Cursor(payload), len(payload), descriptor)
        try:
            return message_class.FromString(payload)
        except DecodeError:
            raise PayloadError("the payload is malformed") from None


def _find_max_field_count(root: Descriptor) -> int:
    visited, pending = {root}, [root]
    while pending:
        children = {field.message_type for field in pending.pop().fields if field.message_type} - visited
        visited |= children
        pending += children
    return max(len(descriptor.fields) for descriptor in visited)


def _check_parse_budget(cursor: Cursor, end: int, descriptor: Descriptor | None) -> None:
    """Subtract each field's cost from `cursor.budget`, until the offset `end` or an end-group tag.

    `descriptor` is None in an unknown group.
    """
    cursor.charge_cost(VALUE_COST * len(descriptor.fields) if descriptor else 0)
    while cursor.offset < end:
        cursor.charge_cost(VALUE_COST // 4)  # bounds the time of the scan
        number, wire_type = divmod(cursor.read_varint(), 8)
        field = descriptor.fields_by_number.get(number) if descriptor and number < 2**29 else None
        message_type = field.message_type if field else None
        if wire_type == _VARINT:
            cursor.read_varint()
        elif wire_type in (_FIXED32, _FIXED64):
            cursor.offset += 4 if wire_type == _FIXED32 else 8
        elif wire_type == _LENGTH_DELIMITED:
            field_end = cursor.read_varint() + cursor.offset
            if message_type:
                _check_parse_budget(cursor, field_end, message_type)
            cursor.offset = field_end
        elif wire_type == _START_GROUP:
            _check_parse_budget(cursor, end, message_type)
        elif wire_type == _END_GROUP:
            return
        else:
            raise PayloadError("the payload is malformed")
