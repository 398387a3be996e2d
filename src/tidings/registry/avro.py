"""Compiles an Avro schema to a reader of its binary encoding.

fastavro is not used, because its memory use cannot be limited. It trusts an array's item count, so a ten-byte
payload can exhaust memory. It also recurses on the C stack. The tests compare this reader with fastavro.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from tidings.core.json_text import sanitize_text
from tidings.registry.avro_logical_types import find_converter
from tidings.registry.cursor import VALUE_COST, Cursor, PayloadError, SchemaError, compute_members_cost
from tidings.registry.scalars import FLOAT32, format_double, format_float

type Reader = Callable[[Cursor], Any]

_FLOAT64 = struct.Struct("<d")


def compile_avro_schema(text: str, references: Sequence[str] = ()) -> Callable[[bytes], object]:
    """Return a function that decodes a payload. That function raises `PayloadError` for invalid input.

    `references` must be in dependency order. Raises `SchemaError` if a schema is invalid.
    """
    compiler = _Compiler()
    try:
        for reference in references:
            compiler.compile_type(msgspec.json.decode(reference), "")
        read_root = compiler.compile_type(msgspec.json.decode(text), "")
    except SchemaError:
        raise
    except AttributeError, LookupError, RecursionError, TypeError, ValueError:
        raise SchemaError("it is not a valid Avro schema") from None
    if read_root is _read_bytes:  # Confluent's serializers write a top-level `bytes` without its length
        return bytes

    def decode_payload(payload: bytes) -> object:
        cursor = Cursor(payload)
        value = read_root(cursor)
        if cursor.offset < len(payload):
            raise PayloadError("bytes remain after the last field")
        return value

    return decode_payload


def _read_bytes(cursor: Cursor) -> bytes:
    return cursor.read_bytes(cursor.read_zigzag())


def _read_string(cursor: Cursor) -> str:
    try:
        return cursor.read_bytes(cursor.read_zigzag()).decode()
    except UnicodeDecodeError:
        raise PayloadError("a string is not UTF-8") from None


def _read_boolean(cursor: Cursor) -> bool:
    if (byte := cursor.read_bytes(1)[0]) > 1:
        raise PayloadError("a boolean is neither 0 nor 1")
    return byte == 1


def _read_choice[T](cursor: Cursor, choices: Sequence[T]) -> T:
    if not 0 <= (index := cursor.read_zigzag()) < len(choices):
        raise PayloadError("the index of a union or an enum is out of range")
    return choices[index]


def _read_blocks(cursor: Cursor) -> Iterator[int]:
    """Yield once for each item of an array or a map."""
    while item_count := cursor.read_zigzag():
        if item_count < 0:
            cursor.read_zigzag()  # the block's size in bytes
        cursor.charge_cost(abs(item_count) * VALUE_COST)
        yield from range(abs(item_count))


_PRIMITIVE_READERS: dict[str, Reader] = {
    "null": lambda _: None,
    "boolean": _read_boolean,
    "int": Cursor.read_zigzag,
    "long": Cursor.read_zigzag,
    "float": lambda cursor: format_float(FLOAT32.unpack(cursor.read_bytes(4))[0]),
    "double": lambda cursor: format_double(_FLOAT64.unpack(cursor.read_bytes(8))[0]),
    "bytes": _read_bytes,
    "string": _read_string,
}


class _Compiler:
    def __init__(self) -> None:
        self._named_readers: dict[str, Reader] = {}

    def compile_type(self, schema: Any, namespace: str) -> Reader:
        if isinstance(schema, str):
            return self._get_reader(schema, namespace)
        if isinstance(schema, list):
            branches = [self.compile_type(branch, namespace) for branch in schema]
            return lambda cursor: _read_choice(cursor, branches)(cursor)
        match schema["type"]:
            case "record" | "error" | "enum" | "fixed":
                return self._compile_named_type(schema, namespace)
            case "array":
                read_item = self.compile_type(schema["items"], namespace)
                return lambda cursor: [read_item(cursor) for _ in _read_blocks(cursor)]
            case "map":
                read_value = self.compile_type(schema["values"], namespace)
                return lambda cursor: {_read_string(cursor): read_value(cursor) for _ in _read_blocks(cursor)}
            case str(name):
                return _apply_logical_type(self._get_reader(name, namespace), schema)
        return self.compile_type(schema["type"], namespace)

    def _get_reader(self, name: str, namespace: str) -> Reader:
        reader = (
            _PRIMITIVE_READERS.get(name)
            or self._named_readers.get(name if "." in name else f"{namespace}.{name}")
            or self._named_readers.get(f".{name}")
        )
        if reader is None:
            raise SchemaError(f"it does not define the type {sanitize_text(name, 100)}")
        return reader

    def _compile_named_type(self, schema: dict[str, Any], namespace: str) -> Reader:
        if "." in (name := schema["name"]):
            namespace, _, name = name.rpartition(".")
        elif schema.get("namespace") is not None:
            namespace = schema["namespace"]
        fields: list[tuple[str, Reader]] = []
        if schema["type"] == "enum":
            reader = _create_enum_reader([str(symbol) for symbol in schema["symbols"]])
        elif schema["type"] == "fixed":
            reader = _create_fixed_reader(int(schema["size"]))
        else:
            reader = _create_record_reader(fields, compute_members_cost(f["name"] for f in schema["fields"]))
        # The name is defined before the fields are compiled, because a field may refer to its own record.
        self._named_readers[f"{namespace}.{name}"] = reader = _apply_logical_type(reader, schema)
        for field in schema.get("fields", ()):
            fields.append((str(field["name"]), self.compile_type(field["type"], namespace)))
        return reader


def _create_enum_reader(symbols: list[str]) -> Reader:
    def read_enum(cursor: Cursor) -> str:
        symbol = _read_choice(cursor, symbols)
        cursor.charge_cost(len(symbol))
        return symbol

    return read_enum


def _create_fixed_reader(size: int) -> Reader:
    return lambda cursor: cursor.read_bytes(size)


def _create_record_reader(fields: list[tuple[str, Reader]], cost: int) -> Reader:
    def read_record(cursor: Cursor) -> dict[str, object]:
        cursor.charge_cost(cost)
        return {name: read_field(cursor) for name, read_field in fields}

    return read_record


def _apply_logical_type(reader: Reader, schema: dict[str, Any]) -> Reader:
    if convert := find_converter(schema):
        return lambda cursor: convert(reader(cursor))
    return reader
