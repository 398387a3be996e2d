"""The limits and the JSON parser that filters and templates share."""

import json
from decimal import Decimal
from typing import Any

import msgspec

from tidings.core.errors import RequestError
from tidings.core.json_text import exceeds_max_depth, sanitize_text

MAX_EXPRESSION_BYTES = 32 * 1024
MAX_EXPRESSION_DEPTH = 16  # levels of objects and arrays, including the outermost
MAX_EXPONENT = 1_000_000


class Number(Decimal):
    """A number in a filter or a template. `text` is the number exactly as it was written."""

    text: str


def build_field_error(path: str, problem: str) -> RequestError:
    """Return the error for the member at `path`, such as `filter.data.total`."""
    return RequestError("INVALID_REQUEST", f"`{sanitize_text(path)}` {problem}.")


def parse_expression_text(source: str, name: str) -> Any:
    """Decode the JSON `source`, with each number as a `Number`. `name` is the field name for errors.

    Raises `RequestError` if `source` is not JSON, exceeds a limit, or repeats a member name in one object.
    """

    def parse_number(text: str) -> Number:
        _, _, exponent = text.lower().partition("e")
        if exponent and Decimal(exponent).copy_abs() > MAX_EXPONENT:
            raise build_field_error(name, f"has a number whose exponent exceeds {MAX_EXPONENT:,}")
        number = Number(text)
        number.text = text
        return number

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for member, value in pairs:
            if member in members:
                raise build_field_error(name, f"has `{sanitize_text(member)}` twice in one object")
            members[member] = value
        return members

    encoded = source.encode(errors="surrogatepass")
    if len(encoded) > MAX_EXPRESSION_BYTES:
        raise build_field_error(name, f"is larger than the limit of {MAX_EXPRESSION_BYTES // 1024} KiB")
    if exceeds_max_depth(encoded, MAX_EXPRESSION_DEPTH):
        raise build_field_error(name, f"nests too deeply; the limit is {MAX_EXPRESSION_DEPTH} levels")
    try:
        # `json.loads` alone would accept NaN and unpaired surrogates.
        msgspec.json.decode(source, type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise build_field_error(name, f"is not JSON. {error}") from None
    return json.loads(
        source, parse_int=parse_number, parse_float=parse_number, object_pairs_hook=build_object
    )
