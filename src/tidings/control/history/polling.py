"""Polling: reads a project's message feed from a cursor."""

from itertools import islice
from typing import Annotated

from msgspec import Meta, Raw

from tidings.control.auth.principals import Caller
from tidings.control.history.poll_cursor import PollCursor, decode_cursor, encode_cursor
from tidings.control.models import PAGE_SIZE, Name, ProjectQuery, Response, Time
from tidings.core import clock
from tidings.core.errors import GoneError, RequestError, UnavailableError
from tidings.core.events import Event
from tidings.core.ids import get_id_timestamp
from tidings.core.marker_index import Markers
from tidings.core.message_feed import FeedEntry, decode_segments
from tidings.kinds.messages.event_types import check_patterns, matches_type
from tidings.kinds.messages.kind import MESSAGES
from tidings.storage import history_reader, message_feed
from tidings.storage.pool import Db

MAX_PAGE_BYTES = 4 * 1024 * 1024  # a page ends once its bodies total at least this size
# The maximum number of `read_slice` calls per request. It bounds the work if most messages are filtered out.
MAX_SLICE_COUNT = 50


class MessageQuery(ProjectQuery):
    since: Annotated[Time | None, Meta(description="Skip messages with an earlier `timestamp`.")] = None
    type: Annotated[Name | None, Meta(description="An event type, or a pattern with `*`.")] = None
    cursor: Annotated[str | None, Meta(description="The `nextCursor` of the previous page.")] = None
    limit: Annotated[int, Meta(ge=1, le=PAGE_SIZE, description="The maximum number of items.")] = PAGE_SIZE


class FeedPage[T](Response):
    items: list[T]
    next_cursor: Annotated[str, Meta(description="Store it, and pass it as `cursor` in the next request.")]


async def list_messages(caller: Caller, query: MessageQuery) -> FeedPage[Raw]:
    owner = await caller.require_project(query.project_id, "webhooks:read", MESSAGES.name)
    if query.type is not None:
        try:
            check_patterns([query.type])
        except RequestError as error:
            raise RequestError("INVALID_REQUEST", f"`type` is invalid. {error.message}") from None
    reader = _PageReader(caller.runtime.pool, (await caller.get_config()).markers, owner, query)
    for _ in range(MAX_SLICE_COUNT):
        if not await reader.read_slice():
            break
    return FeedPage(reader.items, encode_cursor(reader.cursor, owner))


def _create_expired_error(history_start: int) -> GoneError:
    return GoneError(
        "CURSOR_EXPIRED",
        f"Messages after `cursor` have expired: history begins at {clock.format_rfc3339(history_start)}."
        " Omit `cursor` to continue with the oldest retained message.",
    )


class _PageReader:
    """Collects one page's `items`. `cursor` advances only past messages that were added or are excluded."""

    def __init__(self, db: Db, markers: Markers, owner: str, query: MessageQuery) -> None:
        self._db, self._markers, self._owner, self._limit = db, markers, owner, query.limit
        self._patterns = None if query.type is None else [query.type]
        self._exact_type = query.type if query.type and "*" not in query.type else None
        # A `type_key` is a hash of an owner and an event type. This set holds the keys that are known not to
        # match `_owner` or `_patterns`, so that their feed segments can be skipped.
        self._excluded_type_keys: set[int] = set()
        self._starts_at_oldest = query.cursor is None
        self._byte_count = 0
        self.items: list[Raw] = []
        self.cursor = PollCursor() if query.cursor is None else decode_cursor(query.cursor, owner)
        if query.since:
            self.cursor = self.cursor.skip_to_time(clock.from_datetime(query.since))

    async def read_slice(self) -> bool:
        """Add the next messages to `items`. Returns False if the page is complete or the feed has ended."""
        feed = await message_feed.read_slice(
            self._db, self._owner, self._exact_type, self.cursor.position, PAGE_SIZE
        )
        if self._starts_at_oldest:
            self.cursor, self._starts_at_oldest = self.cursor.skip_to_time(feed.history_start), False
        if self.cursor.position < feed.pruned_position:
            raise _create_expired_error(feed.history_start)
        segments = (segment for segment in feed.segments if segment.type_key not in self._excluded_type_keys)
        entries = list(islice(filter(self._is_unread, decode_segments(segments)), PAGE_SIZE))
        if not await self._add_entries(entries, feed.history_start):
            return False
        if len(entries) < PAGE_SIZE:
            self.cursor = self.cursor.skip_to_position(feed.end_position)
        return self.cursor.position < feed.last_position

    def _is_unread(self, entry: FeedEntry) -> bool:
        return entry.position > self.cursor.position and get_id_timestamp(entry.event_id) >= self.cursor.since

    async def _add_entries(self, entries: list[FeedEntry], history_start: int) -> bool:
        """Add the messages of `entries` to `items`. Returns False if the page must end."""
        if not entries:
            return True
        event_ids = {entry.event_id for entry in entries}
        events = await history_reader.get_events(self._db, event_ids)
        if missing_ids := event_ids - events.keys():
            missing_ids -= await message_feed.find_erased_ids(self._db, missing_ids)
        for entry in entries:
            if entry.event_id in missing_ids:
                if self.items:  # return the items so far; the next request raises the error
                    return False
                raise _create_missing_error(entry.event_id, history_start)
            self.cursor = self.cursor.skip_to_position(entry.position)
            if event := events.get(entry.event_id):
                self._add_event(event, entry.type_key)
            if len(self.items) == self._limit or self._byte_count >= MAX_PAGE_BYTES:
                return False
        return True

    def _add_event(self, event: Event, type_key: int) -> None:
        # `event.owner` differs from `_owner` only if the two owners hash to the same feed key.
        if event.owner != self._owner or not matches_type(self._patterns, event.type):
            self._excluded_type_keys.add(type_key)
        elif not (self._markers.is_erased(event) or self._markers.is_cancelled(event)):
            self.items.append(event.body)
            self._byte_count += len(event.body)


def _create_missing_error(event_id: str, history_start: int) -> GoneError | UnavailableError:
    if (timestamp := get_id_timestamp(event_id)) < history_start:
        return _create_expired_error(history_start)
    return UnavailableError(
        f"The next message, {event_id}, is missing from history. The operator can restore it with"
        f" `tidings rebuild`. To skip it instead, add `since={clock.format_rfc3339(timestamp + 1)}`."
    )
