"""Determines whether a record was published before an endpoint was created or enabled.

An event's `log_append_time` comes from the broker's clock, and an endpoint's activation time comes from
PostgreSQL's clock. The two times are usually compared directly. If they differ by at most MAX_CLOCK_SKEW_MS,
the record's offset is compared with `endpoint.start_offsets` instead. That field holds the topic's end
offsets at activation. If the field is empty, the times are always compared.
"""

import struct
from collections.abc import Iterable

from tidings.core.clock import MINUTE_MS, SECOND_MS
from tidings.core.config import Endpoint
from tidings.core.events import Event

# Offsets are compared only within this interval of the activation, because a recreated topic restarts at
# offset 0. Outside this interval, timestamps are compared.
MAX_CLOCK_SKEW_MS = 5 * MINUTE_MS
# The tolerance for `log_append_time - created_at`. A record with a larger difference was published late.
MAX_PRODUCER_LAG_MS = 5 * SECOND_MS

_OFFSET = struct.Struct(">q")


def pack_offsets(offsets: Iterable[int]) -> bytes:
    """Encode `offsets` compactly, as 8 bytes per partition, because workers cache them for each endpoint."""
    return b"".join(map(_OFFSET.pack, offsets))


def is_published_before(event: Event, endpoint: Endpoint, activated_at: int) -> bool:
    """Return True if the record of `event` was published before `activated_at`.

    `endpoint.start_offsets` must be the topic's end offsets at `activated_at`.
    """
    if (
        abs(event.log_append_time - activated_at) <= MAX_CLOCK_SKEW_MS
        and endpoint.start_offsets
        and event.record_origin
    ):
        try:
            partition, offset = map(int, event.record_origin.split(":"))
        except ValueError:  # a malformed item in the `events` topic
            return event.log_append_time < activated_at
        byte_index = partition * _OFFSET.size
        if 0 <= byte_index < len(endpoint.start_offsets):
            start_offset: int = _OFFSET.unpack_from(endpoint.start_offsets, byte_index)[0]
            return offset < start_offset
    return event.log_append_time < activated_at
