"""Base classes and field types that request and response models share."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from tidings.core import clock

PAGE_SIZE = 100

# No control characters: PostgreSQL rejects NUL, and other control characters would corrupt logs and pages.
_SINGLE_LINE_PATTERN = r"^[^\u0000-\u001f\u007f-\u009f]*$(?!\n)"
Name = Annotated[str, Meta(min_length=1, max_length=255, pattern=_SINGLE_LINE_PATTERN)]
Description = Annotated[str, Meta(max_length=1000, pattern=r"^[^\u0000]*$")]
Url = Annotated[
    str,
    Meta(description="An HTTPS URL with a public host name.", examples=["https://your-app-domain.com/hooks"]),
]
Version = Annotated[int, Meta(ge=0, le=2**31 - 1, description="The endpoint's `version`, as last read.")]
PageLimit = Annotated[int, Meta(ge=1, le=PAGE_SIZE)]
Time = Annotated[datetime, Meta(tz=True)]
Headers = Annotated[dict[str, str], Meta(description="Extra request headers. Their values are never shown.")]


class Request(Struct, rename="camel", forbid_unknown_fields=True):
    """A request body. An unknown field is rejected, never ignored."""


class Empty(Request):
    pass


class Query(Struct, rename="camel"):
    pass


class ProjectQuery(Query):
    project_id: Annotated[Name | None, Meta(description="Required unless the caller is an API key.")] = None


class OptionalProjectQuery(Query):
    project_id: Annotated[Name | None, Meta(description="If given, it must be the resource's project.")] = (
        None
    )


class Response(Struct, rename="camel"):
    pass


class Page[T](Response):
    items: list[T]
    next_cursor: str | None


def build_page[R, T](
    rows: Sequence[R], get_cursor: Callable[[R], str], build_item: Callable[[R], T], limit: int = PAGE_SIZE
) -> Page[T]:
    """Build a page from `rows`. The caller must query `limit + 1` rows, to detect a next page."""
    return Page(
        [build_item(row) for row in rows[:limit]], get_cursor(rows[limit - 1]) if len(rows) > limit else None
    )


def format_time(timestamp_ms: int | None) -> str | None:
    return None if timestamp_ms is None else clock.format_rfc3339(timestamp_ms)
