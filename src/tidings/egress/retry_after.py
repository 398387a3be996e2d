"""Reads and parses the `Retry-After` header (RFC 9110, section 10.2.3)."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from tidings.core import clock
from tidings.egress.responses import Response

# A number of at least this value is parsed as a Unix time (2001 or later), not as a delay (over 31 years).
MIN_UNIX_TIME_SECONDS = 10**9
MAX_VALUE_COUNT = 8

_NUMBER = re.compile(r"\d+(?:\.\d*)?|\.\d+")
# Proxies join repeated headers with commas. A comma after a weekday is part of a date, not a separator.
_VALUE_SEPARATOR = re.compile(r"(?<!mon|tue|wed|thu|fri|sat|sun|day),", flags=re.IGNORECASE)


def get_retry_after(response: Response) -> str | None:
    """Return all `Retry-After` values joined by commas, or None if they are absent or not printable ASCII."""
    if "Retry-After" not in response.headers:
        return None
    value = ", ".join(response.headers.getall("Retry-After"))
    return value if value and value.isascii() and value.isprintable() else None


def parse_delay_ms(value: str, now_ms: int) -> int | None:
    """Return the delay from `now_ms`, clamped to between 0 and one day, or None if `value` is invalid.

    Accepts whole or fractional seconds, an HTTP or ISO 8601 date, and a Unix time in seconds, milliseconds,
    microseconds or nanoseconds. If `value` is a comma-separated list, the result is the longest valid delay
    among its first MAX_VALUE_COUNT items.
    """
    if not value.isascii():
        return None
    delays_ms = [
        delay_ms
        for item in _VALUE_SEPARATOR.split(value, maxsplit=MAX_VALUE_COUNT)[:MAX_VALUE_COUNT]
        if (delay_ms := _parse_item_delay_ms(item.strip(" \t"), now_ms)) is not None
    ]
    return round(max(0, min(max(delays_ms), clock.DAY_MS))) if delays_ms else None


def _parse_item_delay_ms(text: str, now_ms: int) -> float | None:
    if not _NUMBER.fullmatch(text):
        return None if (time_ms := _parse_date_ms(text)) is None else time_ms - now_ms
    number = float(text)
    for units_per_second in 10**9, 10**6, 10**3, 1:
        if number >= MIN_UNIX_TIME_SECONDS * units_per_second:
            return number / units_per_second * clock.SECOND_MS - now_ms
    return number * clock.SECOND_MS


def _parse_date_ms(text: str) -> int | None:
    text, leap_second_count = re.subn(r"(?<=\d\d:\d\d):60\b", ":59", text)  # `datetime` rejects second 60
    try:
        parsed_date = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
    except ValueError, OverflowError:
        return None
    return (
        clock.from_datetime(parsed_date.replace(tzinfo=parsed_date.tzinfo or UTC))
        + leap_second_count * clock.SECOND_MS
    )
