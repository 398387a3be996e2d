"""Compiles a registry schema to a function that decodes a record's bytes after the schema ID to JSON."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Raw

from tidings.core.errors import UnavailableError
from tidings.core.json_text import exceeds_max_depth, sanitize_text
from tidings.registry.avro import compile_avro_schema
from tidings.registry.cursor import SchemaError
from tidings.registry.plain import create_depth_error, validate_json

type BodyDecoder = Callable[[bytes], Raw]  # raises `PayloadError` or `InvalidRecordError`

_encode = msgspec.json.Encoder().encode


class Schema(NamedTuple):
    type: str
    text: str
    references: dict[str, str]  # the text of each transitive reference by name, dependencies first

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.references.values()))


def compile_schema(schema: Schema) -> BodyDecoder:
    """Return the decoder for `schema`.

    Raises `SchemaError` if `schema` is invalid. Raises `UnavailableError` if `schema` is Protobuf and the
    `protobuf` extra is not installed.
    """
    match schema.type:
        case "JSON":
            return validate_json
        case "AVRO":
            decode_body = compile_avro_schema(schema.text, list(schema.references.values()))
        case "PROTOBUF":
            try:
                from tidings.registry.protobuf.schema import compile_protobuf_schema
            except ImportError:
                raise UnavailableError(
                    "Decoding Protobuf needs the `protobuf` extra. In a clone of Tidings, run "
                    '`pip install ".[protobuf]"`, then restart.'
                ) from None
            decode_body = compile_protobuf_schema(schema.text, schema.references)
        case _:
            raise SchemaError(f"its type, {sanitize_text(schema.type, 40)}, is not supported")

    def decode_to_json(body: bytes) -> Raw:
        try:
            document = _encode(decode_body(body))
        except RecursionError:
            raise create_depth_error() from None
        if exceeds_max_depth(document):
            raise create_depth_error()
        return Raw(document)

    return decode_to_json
