"""Builds a descriptor pool from a registry's Protobuf schema and its references."""

import importlib
import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress

# Fail at import time if `google.type` is not installed. Otherwise a schema that uses it would seem invalid.
import google.type.money_pb2  # noqa: F401
from google.protobuf import text_format
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from tidings.core.json_text import sanitize_text
from tidings.registry.cursor import SchemaError
from tidings.registry.protobuf.proto_text import parse_proto_text

_ROOT_NAME = "<root>"
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
# Serializers import these files without registering them as references.
_GOOGLE_FILE = re.compile(r"(google/(?:protobuf|type)/[a-z_]+)\.proto")
_CONFLUENT_FILES = {
    "confluent/type/decimal.proto": """syntax = "proto3"; package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
    "confluent/types/decimal.proto": 'syntax = "proto3"; import "confluent/type/decimal.proto";',
    "confluent/type/variant.proto": """syntax = "proto3"; package confluent.type;
        message Variant { bytes metadata = 1; bytes value = 2; }""",
}


def build_file_descriptor(text: str, references: Mapping[str, str]) -> FileDescriptor:
    """Return the descriptor of `text`, in a new pool. `references` maps import names to their text.

    Raises `SchemaError` if a schema is invalid.
    """
    pool, texts = DescriptorPool(), {**_CONFLUENT_FILES, **references, _ROOT_NAME: text}
    is_added: dict[str, bool] = {}

    def add_file(name: str) -> bool:
        if name not in is_added:
            is_added[name] = False
            if file := _load_google_file(name) or (_parse_file(texts[name]) if name in texts else None):
                # Skip unavailable imports, because the schema might use them only for custom options. If a
                # field needs a type from a skipped import, the pool raises an error.
                file.name, file.dependency[:] = name, list(filter(add_file, file.dependency))
                for field_name in "public_dependency", "weak_dependency", "service", "extension":
                    file.ClearField(field_name)
                pool.AddSerializedFile(file.SerializeToString())
                is_added[name] = True
        return is_added[name]

    try:
        add_file(_ROOT_NAME)
    except SchemaError:
        raise
    except (AttributeError, DecodeError, RecursionError, TypeError, ValueError, text_format.Error) as error:
        raise SchemaError(f"it is not a valid Protobuf schema ({sanitize_text(str(error), 200)})") from None
    return pool.FindFileByName(_ROOT_NAME)


def _parse_file(text: str) -> FileDescriptorProto:
    """Parse `text`, which is `.proto` text or a base64 descriptor.

    Some serializers register a base64 descriptor, and some registries return that descriptor unchanged.
    """
    if _BASE64.fullmatch(text):
        return FileDescriptorProto.FromString(b64decode(text))
    return parse_proto_text(text)


def _load_google_file(name: str) -> FileDescriptorProto | None:
    if match := _GOOGLE_FILE.fullmatch(name):
        with suppress(ModuleNotFoundError):
            module = importlib.import_module(f"{match[1].replace('/', '.')}_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    return None
