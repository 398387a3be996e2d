"""Converts the text of a `.proto` file to a file descriptor.

Text is the only form that every registry returns. `protoc` cannot compile that text, because it has explicit
`map_entry` options, and custom options whose definitions are not imported.
"""

import re
import threading
from collections.abc import Iterable
from typing import Any

from antlr4.error.ErrorListener import ErrorListener
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import DescriptorProto, Edition, FieldDescriptorProto, FileDescriptorProto
from proto_schema_parser import ast
from proto_schema_parser.parser import Parser

from tidings.registry.cursor import SchemaError

_STRING_OR_COMMENT = re.compile(r"""("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')|//[^\n]*+|/\*.*?\*/""", re.S)
_PARSER_LOCK = threading.Lock()  # ANTLR shares its prediction cache between parsers
_SCALAR_TYPES = {
    name.removeprefix("TYPE_").lower(): number
    for name, number in FieldDescriptorProto.Type.items()
    if name not in ("TYPE_MESSAGE", "TYPE_ENUM", "TYPE_GROUP")
}


class _RaisingListener(ErrorListener):  # type: ignore[misc]
    """By default ANTLR prints a syntax error and returns a partial tree."""

    def syntaxError(self, *_: object) -> None:  # noqa: N802
        raise SchemaError("it has a syntax error")


def _install_listener(recognizer: Any) -> None:
    recognizer.removeErrorListeners()
    recognizer.addErrorListener(_RaisingListener())


def parse_proto_text(text: str) -> FileDescriptorProto:
    """Return the messages, enums and imports of `text`. The descriptor pool resolves their type names."""
    # The parser accepts comments only between declarations.
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text)
    with _PARSER_LOCK:
        tree = Parser(setup_lexer=_install_listener, setup_parser=_install_listener).parse(text)
    file = FileDescriptorProto(syntax="editions" if tree.edition else tree.syntax or "proto2")
    if tree.edition:
        file.edition = Edition.Value(f"EDITION_{tree.edition}")
    for element in tree.file_elements:
        match element:
            case ast.Package():
                file.package = element.name
            case ast.Import():
                file.dependency.append(element.name)
            case ast.Option():
                _apply_options(file, [element])
            case ast.Message():
                _add_message(file.message_type, element, file.syntax)
            case ast.Enum():
                _add_enum(file.enum_type, element)
    return file


def _apply_options(descriptor: Any, elements: Iterable[object]) -> None:
    """Copy the options that affect decoding."""
    for option in elements:
        match option:
            case ast.Option(name="map_entry" | "allow_alias"):
                setattr(descriptor.options, option.name, option.value is True)
            case ast.Option(value=ast.Identifier(name=value)) if re.fullmatch(r"features\.\w+", option.name):
                text_format.Merge(f"{option.name.partition('.')[2]}: {value}", descriptor.options.features)


def _add_enum(enums: Any, element: ast.Enum) -> None:
    enum = enums.add(name=element.name)
    _apply_options(enum, element.elements)
    for value in element.elements:
        if isinstance(value, ast.EnumValue):
            enum.value.add(name=value.name, number=value.number)


def _add_message(messages: Any, element: ast.Message | ast.Group, syntax: str) -> None:
    message = messages.add(name=element.name)
    _apply_options(message, element.elements)
    for child in element.elements:
        match child:
            case ast.Message():
                _add_message(message.nested_type, child, syntax)
            case ast.Enum():
                _add_enum(message.enum_type, child)
    # Add map entry types after the declared messages. The Java serializer's message indexes count only the
    # declared messages.
    optional_fields = []
    for child in element.elements:
        match child:
            case ast.Field() | ast.Group():
                field = _add_field(message, child, syntax)
                if syntax == "proto3" and child.cardinality == ast.FieldCardinality.OPTIONAL:
                    optional_fields.append(field)
            case ast.MapField():
                entry = message.nested_type.add(name=f"{child.name}__Entry", options={"map_entry": True})
                _add_field(entry, ast.Field("key", 1, child.key_type), syntax)
                _add_field(entry, ast.Field("value", 2, child.value_type), syntax)
                repeated = ast.FieldCardinality.REPEATED
                _add_field(message, ast.Field(child.name, child.number, entry.name, repeated), syntax)
            case ast.OneOf():
                for member in child.elements:
                    if isinstance(member, ast.Field | ast.Group):
                        _add_field(message, member, syntax).oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=child.name)
    # Each optional field gets a synthetic oneof, which must follow the declared oneofs.
    for field in optional_fields:
        field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
        message.oneof_decl.add(name=f"__{field.name}")


def _add_field(message: DescriptorProto, element: ast.Field | ast.Group, syntax: str) -> Any:
    label = "LABEL_REPEATED" if element.cardinality == ast.FieldCardinality.REPEATED else "LABEL_OPTIONAL"
    field = message.field.add(name=element.name, number=element.number, label=label)
    if isinstance(element, ast.Group):
        _add_message(message.nested_type, element, syntax)
        field.name, field.type, field.type_name = element.name.lower(), field.TYPE_GROUP, element.name
    else:
        _apply_options(field, element.options)
        if element.type in _SCALAR_TYPES:
            field.type = _SCALAR_TYPES[element.type]
        else:
            field.type_name = element.type
    field.json_name = field.name  # the pool refuses fields whose camel-case names collide
    return field
