"""Restores the decimals in the `{"schema": …, "payload": …}` envelope of Kafka Connect's JSON converter.

By default the converter writes a decimal as base64. The decimal's scale is only in the envelope's `schema`.
"""

from base64 import b64decode
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from tidings.core.json_text import JSON_NULL, MEMBERS_DECODER
from tidings.registry.scalars import format_decimal

DECIMAL_NAME = "org.apache.kafka.connect.data.Decimal"
VARIABLE_SCALE_DECIMAL_NAME = "io.debezium.data.VariableScaleDecimal"
ENVELOPE_PREFIX = b'{"schema":{'
MAX_SCHEMA_BYTES = 1024 * 1024

type _Converter = Callable[[Raw], object]

_decode_elements = msgspec.json.Decoder(list[Raw]).decode
_encode = msgspec.json.Encoder().encode


def restore_decimals(document: Raw) -> Raw:
    """Return `document` with its decimals as numbers, or unchanged if it is not a well-formed envelope."""
    try:
        members = MEMBERS_DECODER.decode(document)
        schema = bytes(members["schema"])
        if (
            len(schema) <= MAX_SCHEMA_BYTES
            and b'Decimal"' in schema
            and (convert := _compile_schema_json(schema))
        ):
            return Raw(_encode({**members, "payload": convert(members["payload"])}))
    except AttributeError, LookupError, TypeError, ValueError:
        pass
    return document


@lru_cache(maxsize=32)
def _compile_schema_json(schema: bytes) -> _Converter | None:
    return _compile_schema(msgspec.json.decode(schema))


def _compile_schema(schema: dict[str, Any]) -> _Converter | None:
    """Return None if `schema` contains no decimal."""
    convert = _compile_non_null_schema(schema)
    if convert is None:
        return None
    return lambda value: value if value == JSON_NULL else convert(value)


def _compile_non_null_schema(schema: dict[str, Any]) -> _Converter | None:
    if schema.get("name") == DECIMAL_NAME:
        scale = int(schema["parameters"]["scale"])
        return lambda value: _convert_decimal(value, scale)
    if schema.get("name") == VARIABLE_SCALE_DECIMAL_NAME:
        return _convert_variable_scale_decimal
    match schema["type"]:
        case "array" if convert_item := _compile_schema(schema["items"]):
            return lambda value: [convert_item(item) for item in _decode_elements(value)]
        case "map" if convert_value := _compile_schema(schema["values"]):
            return lambda value: _convert_map(value, convert_value)
        case "struct":
            fields = {f["field"]: convert for f in schema["fields"] if (convert := _compile_schema(f))}
            return (lambda value: _convert_struct(value, fields)) if fields else None
    return None


def _convert_decimal(value: Raw, scale: int) -> Raw:
    if not bytes(value).startswith(b'"'):  # already a number, with `decimal.format=NUMERIC`
        return value
    return format_decimal(msgspec.json.decode(value, type=bytes), scale)


def _convert_variable_scale_decimal(value: Raw) -> Raw:
    members = msgspec.json.decode(value)
    return format_decimal(b64decode(members["value"]), int(members["scale"]))


def _convert_struct(value: Raw, fields: dict[str, _Converter]) -> object:
    members = MEMBERS_DECODER.decode(value)
    return {name: fields[name](member) if name in fields else member for name, member in members.items()}


def _convert_map(value: Raw, convert_value: _Converter) -> object:
    if bytes(value).startswith(b"["):  # a map whose keys are not strings is an array of pairs
        return [(key, convert_value(item)) for key, item in map(_decode_elements, _decode_elements(value))]
    return {name: convert_value(member) for name, member in MEMBERS_DECODER.decode(value).items()}
