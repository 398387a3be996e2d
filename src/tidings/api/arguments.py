"""Parses a request's path, query and body. An unknown query parameter or JSON member is an error."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
from multidict import MultiMapping

from tidings.control.models import Query
from tidings.core.errors import NotFoundError, RequestError
from tidings.core.json_text import exceeds_max_depth, sanitize_text
from tidings.core.records import is_id

# An empty value is an error for these query parameters, because omitting a tenant filter could select every
# tenant's data. Any other query parameter with an empty value is treated as omitted.
_TENANT_PARAMETERS = ("projectId", "organizationId")


def check_path_parameters(method: str, parameters: Mapping[str, str]) -> None:
    """Raise if a path parameter is not a valid id. The status is 400 for PUT, and 404 for other methods."""
    for name, value in parameters.items():
        if not is_id(value):
            if method == "PUT":
                raise RequestError(
                    "INVALID_REQUEST", f"`{name}` must be 1 to 255 bytes, without control characters."
                )
            raise NotFoundError("resource")


@cache
def _get_parameter_names(query_type: type[msgspec.Struct]) -> list[str]:
    return [field.encode_name for field in msgspec.structs.fields(query_type)]


def parse_query(parameters: MultiMapping[str], query_type: type[msgspec.Struct] = Query) -> msgspec.Struct:
    known_names = _get_parameter_names(query_type)
    for name, value in parameters.items():
        if name not in known_names:
            expected = ", ".join(f"`{known_name}`" for known_name in known_names) or "none"
            raise RequestError(
                "INVALID_REQUEST",
                f"Unknown query parameter `{sanitize_text(name)}`. This route accepts {expected}.",
            )
        if len(parameters.getall(name)) > 1:
            raise RequestError("INVALID_REQUEST", f"The query parameter `{name}` is given more than once.")
        if not value and name in _TENANT_PARAMETERS:
            raise RequestError("INVALID_REQUEST", f"The query parameter `{name}` is empty.")
    try:
        values = {name: value for name, value in parameters.items() if value}
        return msgspec.convert(values, query_type, strict=False)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError("INVALID_REQUEST", f"{sanitize_text(str(error))}.") from None


def parse_body(body: bytes, body_type: Any) -> Any:
    """Decode the JSON `body` as `body_type`. An empty body is read as `{}`."""
    if exceeds_max_depth(body):
        raise RequestError("INVALID_REQUEST", "The body nests too deeply.")
    try:
        return msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=body_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError("INVALID_REQUEST", f"{sanitize_text(str(error))}.") from None
