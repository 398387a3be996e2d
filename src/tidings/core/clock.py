"""Timestamps: integer Unix milliseconds internally, and RFC 3339 in external interfaces."""

import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)

# The years 1 to 9999, which `datetime` and RFC 3339 can represent.
MIN_TIMESTAMP_MS = (datetime.min.replace(tzinfo=UTC) - _EPOCH) // _MILLISECOND
MAX_TIMESTAMP_MS = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MILLISECOND


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def from_datetime(value: datetime) -> int:
    return (value - _EPOCH) // _MILLISECOND


def to_datetime(timestamp_ms: int) -> datetime:
    return _EPOCH + timestamp_ms * _MILLISECOND


@lru_cache(maxsize=64)  # all records of a Kafka batch share one timestamp
def format_rfc3339(timestamp_ms: int) -> str:
    return to_datetime(timestamp_ms).isoformat(timespec="milliseconds").replace("+00:00", "Z")
