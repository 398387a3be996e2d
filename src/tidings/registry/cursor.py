"""Bounds-checked reads of a binary payload, with a budget for the JSON that the payload expands to."""

from collections.abc import Iterable

from tidings.core.errors import InvalidRecordError

# The limit on the total cost of one payload's decoded values. The payload's size is not a bound, because one
# byte of Avro or Protobuf can expand to any number of values. An array element costs VALUE_COST. An object
# member costs VALUE_COST plus the length of its name.
MAX_COST = 4 * 1024 * 1024
VALUE_COST = 16


class PayloadError(ValueError):
    """A payload does not match its schema. The message is a lower-case clause that quotes no payload data."""


class SchemaError(ValueError):
    """A schema is invalid or unsupported. The message is a lower-case clause."""


class Cursor:
    __slots__ = ("budget", "data", "offset")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0
        self.budget = MAX_COST

    def charge_cost(self, cost: int) -> None:
        self.budget -= cost
        if self.budget < 0:
            raise InvalidRecordError("RECORD_TOO_LARGE", "The record expands to too many JSON values.")

    def read_bytes(self, size: int) -> bytes:
        start = self.offset
        self.offset = end = start + size
        if size < 0 or end > len(self.data):
            raise PayloadError("a length exceeds the payload")
        return self.data[start:end]

    def read_varint(self) -> int:
        data, offset = self.data, self.offset
        try:
            byte = data[offset]
            number, shift = byte & 0x7F, 7
            while byte > 0x7F:
                if shift > 63:
                    raise PayloadError("a varint is longer than 10 bytes")
                offset += 1
                byte = data[offset]
                number |= (byte & 0x7F) << shift
                shift += 7
        except IndexError:
            raise PayloadError("the payload is truncated") from None
        self.offset = offset + 1
        return number

    def read_zigzag(self) -> int:
        offset = self.offset
        if offset < len(self.data) and (number := self.data[offset]) <= 0x7F:  # the fast path for one byte
            self.offset = offset + 1
        else:
            number = self.read_varint()
        return (number >> 1) ^ -(number & 1)


def compute_members_cost(names: Iterable[str]) -> int:
    return sum(VALUE_COST + len(name) for name in names)
