"""Converts Protobuf messages to JSON-serializable values.

`json_format` is not used: it writes 64-bit integers as strings, has no output size limit, and is much slower.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from tidings.registry.cursor import VALUE_COST, Cursor, compute_members_cost
from tidings.registry.protobuf.parsing import MessageParser
from tidings.registry.scalars import format_decimal, format_double, format_float, format_timestamp

type Converter = Callable[[Any, Cursor], Any]  # the cursor tracks the record's output size limit


def _convert_timestamp(message: Any, _: Cursor) -> object:
    nanos = message.nanos
    digits = 3 if nanos % 10**6 == 0 else 6 if nanos % 10**3 == 0 else 9
    text = format_timestamp(message.seconds * 10**digits + nanos // 10 ** (9 - digits), digits)
    return text if isinstance(text, str) else {"seconds": message.seconds, "nanos": nanos}


def _convert_duration(message: Any, _: Cursor) -> str:
    nanos = message.seconds * 10**9 + message.nanos
    seconds, fraction = divmod(abs(nanos), 10**9)
    return f"{'-' if nanos < 0 else ''}{seconds}.{fraction:09}".rstrip("0").rstrip(".") + "s"


def _convert_decimal(message: Any, _: Cursor) -> object:
    return format_decimal(message.value, message.scale)


_TIME_CONVERTERS: dict[str, Converter] = {
    "google.protobuf.Timestamp": _convert_timestamp,
    "google.protobuf.Duration": _convert_duration,
}
# A message from one of these files is converted to the value of its only field, or of the field that is set.
_WRAPPER_FILES = tuple(f"google/protobuf/{name}.proto" for name in ("wrappers", "struct", "field_mask"))
_DECIMAL_FIELDS = {("value", FieldDescriptor.TYPE_BYTES), ("scale", FieldDescriptor.TYPE_INT32)}


def _is_decimal(descriptor: Descriptor) -> bool:
    fields = {(field.name, field.type) for field in descriptor.fields if not field.is_repeated}
    has_name = descriptor.full_name == "confluent.type.Decimal" or descriptor.name == "VariableScaleDecimal"
    return has_name and fields >= _DECIMAL_FIELDS


class MessageDecoder:
    """Decodes the messages of one descriptor pool. Each type is compiled when it is first used."""

    def __init__(self) -> None:
        self._parser = MessageParser()
        self._converters: dict[Descriptor, Converter] = {}

    def decode_message(self, descriptor: Descriptor, payload: bytes, cursor: Cursor) -> Any:
        return self._convert_message(self._parser.parse_message(descriptor, payload), cursor)

    def _convert_message(self, message: Any, cursor: Cursor) -> Any:
        descriptor = message.DESCRIPTOR
        if (convert := self._converters.get(descriptor)) is None:
            convert = self._converters[descriptor] = self._compile_message(descriptor)
        return convert(message, cursor)

    def _compile_message(self, descriptor: Descriptor) -> Converter:
        if descriptor.file.name.startswith("google/protobuf/"):
            if descriptor.full_name == "google.protobuf.Any":
                return self._convert_any
            if convert := _TIME_CONVERTERS.get(descriptor.full_name):
                return convert
        if _is_decimal(descriptor):
            return _convert_decimal
        converters = {field: (field.name, self._compile_field(field)) for field in descriptor.fields}
        defaults = {field.name: self._get_default(field) for field in descriptor.fields}
        cost = compute_members_cost(defaults) + sum(len(v) for v in defaults.values() if isinstance(v, str))

        def convert_members(message: Any, cursor: Cursor) -> dict[str, Any]:
            cursor.charge_cost(cost)
            members = defaults.copy()
            for field, value in message.ListFields():
                if entry := converters.get(field):  # an extension field has no entry, and is omitted
                    name, convert = entry
                    members[name] = value if convert is None else convert(value, cursor)
            return members

        if descriptor.file.name not in _WRAPPER_FILES:
            return convert_members
        return lambda message, cursor: next(
            (value for value in convert_members(message, cursor).values() if value is not None), None
        )

    def _convert_any(self, message: Any, cursor: Cursor) -> object:
        """Decode the packed message. `value` stays base64 if the descriptor pool lacks the message's type."""
        try:
            descriptor = message.DESCRIPTOR.file.pool.FindMessageTypeByName(message.type_url.split("/")[-1])
        except KeyError:
            return {"@type": message.type_url, "value": message.value}
        cursor.charge_cost(len(message.value))  # each nested `Any` parses the same bytes again
        return {"@type": message.type_url, "value": self.decode_message(descriptor, message.value, cursor)}

    def _get_default(self, field: FieldDescriptor) -> object:
        if field.is_repeated:
            return {} if _is_map(field) else ()
        if field.has_presence:
            return None
        convert = self._compile_value(field)
        return field.default_value if convert is None else convert(field.default_value, Cursor(b""))

    def _compile_field(self, field: FieldDescriptor) -> Converter | None:
        """Return None if the field's value needs no conversion."""
        if not field.is_repeated:
            return self._compile_value(field)
        is_map = _is_map(field)
        convert = self._compile_value(field.message_type.fields_by_number[2] if is_map else field)

        def convert_items(items: Any, cursor: Cursor) -> object:
            cursor.charge_cost(len(items) * VALUE_COST)
            if not is_map:
                return list(items) if convert is None else [convert(item, cursor) for item in items]
            # Sorted, because the iteration order differs between processes and a record may be read twice.
            return {
                _format_map_key(key): items[key] if convert is None else convert(items[key], cursor)
                for key in sorted(items)
            }

        return convert_items

    def _compile_value(self, field: FieldDescriptor) -> Converter | None:
        if field.message_type:
            return self._convert_message
        if field.type == field.TYPE_DOUBLE:
            return lambda number, _: format_double(number)
        if field.type == field.TYPE_FLOAT:
            return lambda number, _: format_float(number)
        if not field.enum_type:
            return None
        if field.enum_type.full_name == "google.protobuf.NullValue":
            return lambda *_: None
        # The values are reversed so that a number with several aliases maps to its first name.
        names = dict(map(attrgetter("number", "name"), reversed(field.enum_type.values)))

        def convert_enum(number: int, cursor: Cursor) -> str | int:
            name = names.get(number, "")
            cursor.charge_cost(len(name))
            return name or number

        return convert_enum


def _is_map(field: FieldDescriptor) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _format_map_key(key: object) -> object:
    return str(key).lower() if isinstance(key, bool) else key
