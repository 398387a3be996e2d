"""The order and encoding of a project's message feed, which `GET /v1/messages` reads.

The feed lists a project's messages in the order in which the projector committed them. Each message has a
position. It is greater than the position of every earlier message, and greater than
`get_min_position(timestamp)` for the message's own timestamp.

Up to CHUNK_SIZE consecutive messages form a chunk. A chunk is stored as one segment for each message type, so
that an index can serve a type filter. All segments of a chunk have the same position. An entry of a segment
is a one-byte offset followed by the event id. The entry's position is the segment's position minus that
offset.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple
from uuid import UUID

from tidings.core.events import Event

CHUNK_SIZE = 100  # a full segment stays below PostgreSQL's TOAST threshold
POSITIONS_PER_MS = 1000
ENTRY_BYTES = 17


class NewSegment(NamedTuple):
    owner: str
    type: str
    relative_position: int  # the position of the owner's first new message is 1
    entries: bytes


class Segment(NamedTuple):
    position: int
    type_key: int
    entries: bytes


class FeedEntry(NamedTuple):
    position: int
    event_id: str
    type_key: int


def get_min_position(timestamp_ms: int) -> int:
    """Return a position that precedes every message with a timestamp of `timestamp_ms` or later."""
    return timestamp_ms * POSITIONS_PER_MS


def is_pollable(event: Event) -> bool:
    """Return True if `event` is a message. Return False for a test event."""
    return event.kind == "messages" and event.endpoint is None


def sort_messages(events: Iterable[Event]) -> list[Event]:
    """Sort one project's `events` by timestamp, but keep the order of events with the same message key.

    A key's timestamps can decrease, because its records can be forwarded from different partitions.
    """
    latest_times: dict[str, int] = {}
    timed_events = []
    for event in events:
        sort_time = event.log_append_time
        if (key := event.subject) is not None:
            sort_time = latest_times[key] = max(sort_time, latest_times.get(key, 0))
        timed_events.append((sort_time, event))
    return [event for _, event in sorted(timed_events, key=itemgetter(0))]


def build_segments(events: Iterable[Event]) -> Iterator[NewSegment]:
    """Yield the segments that append `events` to their feeds. Each key's events must be in sequence order."""
    events_by_owner = defaultdict[str, list[Event]](list)
    for event in events:
        events_by_owner[event.owner].append(event)
    for owner, owner_events in events_by_owner.items():
        position = 0
        for chunk in batched(sort_messages(owner_events), CHUNK_SIZE, strict=False):
            position += len(chunk)
            entries_by_type = defaultdict[str, list[str]](list)
            for number, event in enumerate(chunk, 1):
                entries_by_type[event.type].append(f"{len(chunk) - number:02x}{event.id}")
            for type_, entries in entries_by_type.items():
                yield NewSegment(owner, type_, position, bytes.fromhex("".join(entries).replace("-", "")))


def decode_segments(segments: Iterable[Segment]) -> Iterator[FeedEntry]:
    """Yield the entries of `segments` in position order. `segments` must be sorted by position."""
    for _, chunk in groupby(segments, attrgetter("position")):
        yield from sorted(
            FeedEntry(position - entry[0], str(UUID(bytes=bytes(entry[1:]))), type_key)
            for position, type_key, entries in chunk
            for entry in batched(entries, ENTRY_BYTES, strict=True)
        )
