"""Splits a file or a request body into records: JSON Lines, pretty-printed objects, or arrays."""

import re
from collections.abc import Iterator

import msgspec

from tidings.core.envelopes import MAX_RECORD_BYTES
from tidings.core.errors import InvalidRecordError
from tidings.core.json_text import MAX_DEPTH, describe_non_finite_number, exceeds_max_depth, find_value_end

_WHITESPACE = re.compile(rb"[ \t\r\n]*+")
# Each of several concatenated files may begin with a byte order mark. An empty array contains no record.
_TOP_LEVEL_SEPARATOR = re.compile(rb"(?:[ \t\r\n]++|\xef\xbb\xbf|\[[ \t\r\n]*+\])*+")
_ERROR_OFFSET = re.compile(r"(?:JSON is malformed: )?(.*) \(byte (\d+)\)")
_MAX_PARTIAL_TOKEN_BYTES = 12  # the length of an escaped surrogate pair
_SYNTAX_DECODER = msgspec.json.Decoder(msgspec.Raw)


def split_document(document: bytes) -> Iterator[tuple[int, bytes]]:
    """Lazily yield the line number and the exact bytes of each record in `document`.

    Raises `InvalidRecordError` at the first record that is not UTF-8 JSON, is larger than MAX_RECORD_BYTES,
    or is nested deeper than MAX_DEPTH.
    """
    scanner = _Scanner(document)
    while scanner.skip(_TOP_LEVEL_SEPARATOR) < len(document):
        if not scanner.consume(b"["):
            yield scanner.read_record()
            continue
        yield scanner.read_record()
        while scanner.consume(b","):
            yield scanner.read_record()
        if not scanner.consume(b"]"):
            raise scanner.build_error("INVALID_JSON", "expected `,` or `]` after the array element")


def is_single_record(document: bytes) -> bool:
    """A fast check that returns True only if `split_document` would yield `document` as its only record."""
    if document[:1] != b"{" or document[-1:] != b"}" or len(document) > MAX_RECORD_BYTES:
        return False
    if exceeds_max_depth(document):  # checked before decoding, which is recursive
        return False
    try:
        _SYNTAX_DECODER.decode(document)
        document.decode()
    except msgspec.DecodeError, UnicodeDecodeError:
        return False
    return True


class _Scanner:
    def __init__(self, document: bytes) -> None:
        self._document = document
        self._offset = 0
        self._line_number = 1

    def skip(self, pattern: re.Pattern[bytes]) -> int:
        """Advance past `pattern`, and return the new offset."""
        match = pattern.match(self._document, self._offset)
        assert match
        self._advance_to(match.end())
        return self._offset

    def consume(self, delimiter: bytes) -> bool:
        """If the next token is `delimiter`, advance past it and return True. Otherwise return False."""
        if is_next := self._document.startswith(delimiter, self.skip(_WHITESPACE)):
            self._offset += len(delimiter)
        return is_next

    def read_record(self) -> tuple[int, bytes]:
        start = self.skip(_WHITESPACE)
        line_number, limit = self._line_number, start + MAX_RECORD_BYTES + 1
        end = find_value_end(self._document, start, limit)
        value = self._document[start : end or limit]
        if end is None and exceeds_max_depth(value):
            raise self.build_error(
                "RECORD_TOO_DEEP", f"the record nests too deeply; the limit is {MAX_DEPTH} levels"
            )
        if len(value) <= MAX_RECORD_BYTES:
            self._check_encoding(value)
        self._check_syntax(value)
        if len(value) > MAX_RECORD_BYTES:
            raise self.build_error("RECORD_TOO_LARGE", "the record is larger than the limit of 256 KiB")
        self._advance_to(start + len(value))
        return line_number, value

    def build_error(self, code: str, cause: str) -> InvalidRecordError:
        return InvalidRecordError(code, f"Line {self._line_number}: {cause}.")

    def _check_encoding(self, value: bytes) -> None:
        try:
            value.decode()
        except UnicodeDecodeError as error:
            line_number = self._get_line_number(self._offset + error.start)
            raise InvalidRecordError(
                "INVALID_JSON", f"Line {line_number} is not UTF-8. Save it as UTF-8."
            ) from None

    def _check_syntax(self, value: bytes) -> None:
        try:
            _SYNTAX_DECODER.decode(value)
        except msgspec.DecodeError as error:
            match = _ERROR_OFFSET.fullmatch(str(error))
            error_offset = int(match[2]) if match else len(value)
            if len(value) > MAX_RECORD_BYTES and error_offset >= len(value) - _MAX_PARTIAL_TOKEN_BYTES:
                return  # the error is caused by truncating `value` at the size limit
            location = self._format_location(self._offset + error_offset)
            cause = describe_non_finite_number(value) or (
                f"{match[1].capitalize()} at {location}" if match else str(error)
            )
            raise self.build_error("INVALID_JSON", f"the record is not JSON. {cause}") from None

    def _format_location(self, offset: int) -> str:
        line_start = max(self._document.rfind(line_end, 0, offset) for line_end in (b"\n", b"\r")) + 1
        column = len(self._document[line_start:offset].decode("utf-8-sig", "replace")) + 1
        return f"line {self._get_line_number(offset)}, column {column}"

    def _get_line_number(self, offset: int) -> int:
        """Return the line number at `offset`, which must not precede the current offset.

        LF, CR LF and CR each end one line.
        """
        count, start = self._document.count, self._offset
        line_count = count(b"\n", start, offset)
        if carriage_return_count := count(b"\r", start, offset):
            line_count += carriage_return_count - count(b"\r\n", start, offset)
        return self._line_number + line_count

    def _advance_to(self, offset: int) -> None:
        if offset > self._offset:
            self._line_number, self._offset = self._get_line_number(offset), offset
