"""Templates: JSON in which `{{path}}` stands for a member of an input document.

A template is compiled to literal fragments with placeholders between them. A member's bytes are copied from
the input, so numbers lose no precision. A placeholder renders as either one whole JSON value or escaped text
inside a string, so the input cannot change the structure around the placeholder.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from tidings.core.expressions import (
    MAX_EXPRESSION_DEPTH,
    Number,
    build_field_error,
    parse_expression_text,
)
from tidings.core.json_text import JSON_NULL, MEMBERS_DECODER, sanitize_text

MAX_PLACEHOLDERS = 256
MAX_OUTPUT_BYTES = 512 * 1024

type Path = tuple[str, ...]  # member names and array indexes; empty for the whole input

_NAME = r"[^\s.{}\[\]'\"|()#!>&^/][^\s.{}\[\]'\"|()]*+"
_SUBSCRIPT = r"\[(?:[0-9]++|'[^']*+')\]"
_PLACEHOLDER = re.compile(rf"\{{\{{ *+(\.|(?:{_NAME}|{_SUBSCRIPT})(?:\.{_NAME}|{_SUBSCRIPT})*+) *+\}}\}}")
_SEGMENT = re.compile(rf"\['([^']*+)'\]|({_NAME})")
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_QUOTE = ord('"')

_encode = msgspec.json.Encoder().encode
_decode_members = MEMBERS_DECODER.decode
_decode_elements = msgspec.json.Decoder(list[Raw]).decode


class OutputLimitError(ValueError):
    """A template's output would exceed MAX_OUTPUT_BYTES."""

    def __init__(self) -> None:
        super().__init__(f"The template's output is larger than the limit of {MAX_OUTPUT_BYTES // 1024} KiB.")


class _Placeholder(NamedTuple):
    path: Path
    is_text: bool  # True if the placeholder is only part of a string


class Template:
    """A compiled template.

    Raises `RequestError` if `source` is invalid. Error messages refer to the template as `name`.
    """

    def __init__(self, source: str, name: str = "template") -> None:
        value = parse_expression_text(source, name)
        if not isinstance(value, dict | list | str):
            raise build_field_error(name, "must be an object, an array or a string")
        literals: list[list[bytes]] = [[]]
        placeholders: list[_Placeholder] = []
        for token in _tokenize(value, name):
            if isinstance(token, bytes):
                literals[-1].append(token)
            else:
                placeholders.append(token)
                literals.append([])
        if len(placeholders) > MAX_PLACEHOLDERS:
            raise build_field_error(name, f"has more than {MAX_PLACEHOLDERS} placeholders")
        self.paths = frozenset(placeholder.path for placeholder in placeholders)
        self._prefix, *suffixes = map(b"".join, literals)
        self._literal_bytes = len(self._prefix) + sum(map(len, suffixes))

        # `render` keeps the input's values in a list, with the whole input at index 0. Each step decodes
        # one level of an object or array, and appends the children that the template needs to the list. No
        # value is decoded twice.
        children: dict[Path, dict[str, None]] = {}
        for path, _ in placeholders:
            for length, segment in enumerate(path):
                children.setdefault(path[:length], {})[segment] = None
        indexes: dict[Path, int] = {(): 0}
        self._steps: list[tuple[int, tuple[str, ...]]] = []
        for parent, segments in children.items():
            self._steps.append((indexes[parent], tuple(segments)))
            for segment in segments:
                indexes[*parent, segment] = len(indexes)
        self._slots = [
            (indexes[path], is_text, suffix)
            for (path, is_text), suffix in zip(placeholders, suffixes, strict=True)
        ]

    def includes_member(self, path: Path) -> bool:
        """Return True if the output contains the input's member at `path`, or one of its ancestors."""
        return any(path[:length] in self.paths for length in range(len(path) + 1))

    def render(self, document: bytes | Raw) -> bytes:
        """Return the output for the JSON `document`.

        Raises `OutputLimitError`, or `msgspec.DecodeError` if `document` is not JSON.
        """
        values = [document if isinstance(document, Raw) else msgspec.json.decode(document, type=Raw)]
        for index, segments in self._steps:
            try:
                children = _decode_members(values[index])
            except msgspec.ValidationError:
                children = _select_elements(values[index], segments)
            for segment in segments:
                values.append(children.get(segment, JSON_NULL))
        parts: list[Any] = [self._prefix]  # `bytes.join` also takes `Raw`, without a copy
        size = self._literal_bytes
        for index, is_text, suffix in self._slots:
            part = _escape_text(bytes(values[index])) if is_text else values[index]
            if (size := size + len(part)) > MAX_OUTPUT_BYTES:
                raise OutputLimitError
            parts += part, suffix
        return b"".join(parts)


def is_placeholder(text: str) -> bool:
    """Return True if `text` is exactly one placeholder, which yields a value of any type."""
    return _PLACEHOLDER.fullmatch(text) is not None


def replace_placeholders(text: str, replacement: str) -> str:
    return _PLACEHOLDER.sub(replacement, text)


def _select_elements(value: Raw, segments: tuple[str, ...]) -> dict[str, Raw]:
    """Return the elements of `value` whose index is in `segments`. A scalar has none."""
    elements = _decode_elements(value) if bytes(value).startswith(b"[") else []
    return {
        segment: elements[int(segment)]
        for segment in segments
        if _INDEX.fullmatch(segment) and int(segment) < len(elements)
    }


def _escape_text(value: bytes) -> bytes:
    """Return the JSON `value` as the contents of a JSON string. `null` becomes empty text."""
    if value[0] == _QUOTE:
        return value[1:-1]
    if value.startswith((b"{", b"[")):
        return _encode(value.decode())[1:-1]
    return b"" if value == b"null" else value


def _tokenize(value: Any, location: str) -> Iterator[bytes | _Placeholder]:
    """Yield the literal fragments and placeholders of `value`. `location` is its path in error messages."""
    match value:
        case dict():
            yield b"{"
            for index, (member, child) in enumerate(value.items()):
                if "{{" in member:
                    raise build_field_error(f"{location}.{member}", "has a placeholder in its member name")
                yield b"%b%b:" % (b"," if index else b"", _encode(member))
                yield from _tokenize(child, f"{location}.{member}")
            yield b"}"
        case list():
            yield b"["
            for index, child in enumerate(value):
                yield b"," if index else b""
                yield from _tokenize(child, f"{location}[{index}]")
            yield b"]"
        case str():
            yield from _tokenize_string(value, location)
        case Number():
            yield value.text.encode()
        case _:
            yield _encode(value)


def _tokenize_string(text: str, location: str) -> Iterator[bytes | _Placeholder]:
    pieces = _PLACEHOLDER.split(text)  # literal text at even indexes, and paths at odd indexes
    if len(pieces) == 3 and not pieces[0] and not pieces[2]:
        yield _Placeholder(_parse_path(pieces[1], location), is_text=False)
        return
    yield b'"'
    for index, piece in enumerate(pieces):
        if index % 2:
            yield _Placeholder(_parse_path(piece, location), is_text=True)
        elif "{{" in piece:
            excerpt = sanitize_text(piece[piece.index("{{") :], 40)
            raise build_field_error(
                location,
                f"has an invalid placeholder at `{excerpt}`. Write a path, such as `{{{{data.id}}}}`",
            )
        else:
            yield _encode(piece)[1:-1]
    yield b'"'


def _parse_path(text: str, location: str) -> Path:
    path = tuple(quoted or bare for quoted, bare in _SEGMENT.findall(text))
    if len(path) > MAX_EXPRESSION_DEPTH:
        raise build_field_error(location, f"has a path of more than {MAX_EXPRESSION_DEPTH} members")
    return path
