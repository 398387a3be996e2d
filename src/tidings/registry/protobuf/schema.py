"""Compiles a Protobuf schema to a function that decodes records in the Confluent wire format."""

from collections.abc import Callable, Mapping

from tidings.registry.cursor import Cursor, PayloadError
from tidings.registry.protobuf.descriptors import build_file_descriptor
from tidings.registry.protobuf.values import MessageDecoder


def compile_protobuf_schema(text: str, references: Mapping[str, str]) -> Callable[[bytes], object]:
    """Return a function that decodes the bytes after the schema ID: the message indexes and the payload.

    That function raises `PayloadError` if the bytes do not match the schema.

    Raises `SchemaError` if `text` or one of `references` is invalid.
    """
    top_level_types = list(build_file_descriptor(text, references).message_types_by_name.values())
    decoder = MessageDecoder()

    def decode_body(body: bytes) -> object:
        # The indexes are a path through the file's nested messages. A count of 0 is short for the path [0].
        cursor, types = Cursor(body), top_level_types
        index_count = cursor.read_zigzag()
        for _ in range(max(index_count, 1)):
            index = cursor.read_zigzag() if index_count else 0
            if index_count < 0 or not 0 <= index < len(types):
                raise PayloadError("a message index is out of range")
            descriptor = types[index]
            types = descriptor.nested_types
        return decoder.decode_message(descriptor, body[cursor.offset :], cursor)

    return decode_body
