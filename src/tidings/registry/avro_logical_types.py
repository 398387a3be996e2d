"""Converts Avro's logical types and Kafka Connect's decimal types to JSON-compatible values."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import UUID

from tidings.registry.connect import DECIMAL_NAME, VARIABLE_SCALE_DECIMAL_NAME
from tidings.registry.cursor import Cursor
from tidings.registry.scalars import format_date, format_decimal, format_time, format_timestamp

type Converter = Callable[[Any], object]


def _convert_big_decimal(data: bytes) -> object:
    cursor = Cursor(data)
    return format_decimal(cursor.read_bytes(cursor.read_zigzag()), cursor.read_zigzag())


def _convert_duration(data: bytes) -> object:
    return dict(zip(("months", "days", "milliseconds"), struct.unpack("<3I", data), strict=True))


# The key is (logical type, underlying type, size). The size is None unless the underlying type is `fixed`.
_CONVERTERS: dict[tuple[str, str, int | None], Converter] = {
    ("date", "int", None): format_date,
    ("time-millis", "int", None): partial(format_time, fraction_digits=3),
    ("time-micros", "long", None): partial(format_time, fraction_digits=6),
    ("big-decimal", "bytes", None): _convert_big_decimal,
    ("uuid", "fixed", 16): lambda data: str(UUID(bytes=data)),
    ("duration", "fixed", 12): _convert_duration,
}
_CONVERTERS |= {
    (f"{prefix}timestamp-{unit}", "long", None): partial(
        format_timestamp, fraction_digits=digits, suffix=zone
    )
    for prefix, zone in (("", "Z"), ("local-", ""))
    for unit, digits in (("millis", 3), ("micros", 6), ("nanos", 9))
}


def find_converter(schema: dict[str, Any]) -> Converter | None:
    """Return the converter for the logical type or Kafka Connect decimal type of `schema`, if any.

    An unknown or invalid logical type also returns None, because Avro requires readers to ignore it.
    """
    type_name, logical_type = schema["type"], schema.get("logicalType")
    if type_name in ("bytes", "fixed") and (
        logical_type == "decimal" or schema.get("connect.name") == DECIMAL_NAME
    ):
        scale = str(schema.get("scale", schema.get("connect.parameters", {}).get("scale", 0)))
        return partial(format_decimal, scale=int(scale)) if scale.removeprefix("-").isdecimal() else None
    if type_name == "record" and schema.get("connect.name") == VARIABLE_SCALE_DECIMAL_NAME:
        fields = [(field["name"], field["type"]) for field in schema["fields"]]
        if fields == [("scale", "int"), ("value", "bytes")]:
            return lambda record: format_decimal(record["value"], record["scale"])
    return _CONVERTERS.get((str(logical_type), type_name, schema["size"] if type_name == "fixed" else None))
