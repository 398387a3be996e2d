"""Converts the text of form fields and query parameters to request models."""

from collections.abc import Mapping
from typing import Any, Literal, cast, get_origin

import msgspec
from msgspec import inspect

from tidings.core.endpoint_options import OPTION_FIELDS, OptionField
from tidings.core.errors import RequestError
from tidings.dashboard.constraints import describe_violation, normalize_numbers

EMPTY_SEQUENCE_TEXT = "none"  # the user enters this for an empty tuple; a blank field means the default
# Labels for error messages, by field name. Any other field is labelled with its name.
_LABELS = {"q": "search", "types": "event types", "overlap_seconds": "overlap"} | {
    option.name: option.label.lower() for option in OPTION_FIELDS.values()
}


# The form field that an error of the endpoint service refers to, by error code.
_FIELDS_BY_ERROR_CODE = {
    "INVALID_URL": "url",
    "INVALID_HEADER": "headers",
    "HEADERS_REQUIRED": "headers",
    "INVALID_TYPES": "types",
    "INVALID_EVENTS": "events",
    "EVENTS_NOT_AVAILABLE": "events",
}


class FieldError(RequestError):
    """The value of the form field `field_name` is invalid."""

    field_name: str


def get_invalid_field(error: RequestError) -> str | None:
    """Return the name of the form field that caused `error`, or None if no single field did."""
    return error.field_name if isinstance(error, FieldError) else _FIELDS_BY_ERROR_CODE.get(error.code)


def parse_fields[Model](model: type[Model], values: Mapping[str, object]) -> Model:
    """Convert `values`, keyed by JSON member name, to `model`.

    Raises `FieldError` for the first invalid or missing field. If the conversion fails although every field
    is valid, raises `RequestError`.
    """
    fields = msgspec.structs.fields(cast(type[msgspec.Struct], model))
    normalized = dict(values)
    for field in fields:
        if (name := field.encode_name) in values:
            normalized[name] = normalize_numbers(inspect.type_info(field.type), values[name])
    try:
        return msgspec.convert(normalized, model, strict=False)
    except msgspec.ValidationError as error:
        # The exception has no structured path, so each field is converted alone to find the invalid one.
        for field in fields:
            if field.encode_name in normalized:
                cause = describe_violation(field.type, normalized[field.encode_name])
            else:
                cause = "Enter a value" if field.required else None
            if cause:
                raise _build_field_error(field.name, cause) from None
        raise RequestError("INVALID_REQUEST", f"Invalid form. {error}.") from None


def _build_field_error(field_name: str, cause: str) -> FieldError:
    label = _LABELS.get(field_name, field_name.replace("_", " "))
    error = FieldError("INVALID_REQUEST", f"Invalid {label}. {cause}.")
    error.field_name = field_name
    return error


def parse_option(option: OptionField, text: str) -> object:
    """Parse the form field `text` as a value of `option`. If `text` is empty, return `option.default`.

    A scalar is returned as text, and a tuple as a list of its comma-separated items. `parse_fields` later
    converts both to the option's type. Any other value is decoded from JSON.

    An option with `json_types` is the exception: the result is `msgspec.Raw`, even if `text` is empty.
    """
    if option.json_types:
        return _decode_json_field(option, text or "null", msgspec.Raw)
    if not text:
        return option.default
    if option.value_type in (str, int, float, bool) or get_origin(option.value_type) is Literal:
        return text
    if get_origin(option.value_type) is tuple:
        return [] if text.lower() == EMPTY_SEQUENCE_TEXT else parse_names(text.strip("[]"))
    return _decode_json_field(option, text, Any)


def _decode_json_field(option: OptionField, text: str, value_type: Any) -> object:
    try:
        return msgspec.json.decode(text, type=value_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _build_field_error(option.name, str(error)) from None


def format_option(option: OptionField, value: object) -> str:
    """Return the form field text for `value`, in the format that `parse_option` reads."""
    if value == option.default:
        return ""
    if isinstance(value, msgspec.Raw):
        return msgspec.json.format(value).decode()
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, tuple):
        return ", ".join(format_option(option, item) for item in value) or EMPTY_SEQUENCE_TEXT
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def parse_names(text: str) -> list[str]:
    """Split comma-separated `text`, dropping empty names."""
    return [name for part in text.split(",") if (name := part.strip())]


def parse_headers(text: str) -> dict[str, str]:
    """Parse `text`, which has one `Name: value` header per line."""
    headers: dict[str, str] = {}
    for line_number, line in enumerate(text.splitlines(), 1):
        name, colon, value = (part.strip() for part in line.partition(":"))
        if name in headers or (name and not colon):
            raise RequestError(
                "INVALID_HEADER",
                f"Line {line_number} of the headers must be `Name: value`, with a unique name.",
            )
        if colon and not value:
            raise RequestError(
                "INVALID_HEADER",
                f"Line {line_number} of the headers has no value. Add one, or delete the line.",
            )
        if colon:
            headers[name] = value
    return headers
