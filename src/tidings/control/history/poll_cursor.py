"""The cursor of `GET /v1/messages`."""

import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import NamedTuple

from tidings.core.errors import RequestError
from tidings.core.ids import hash_parts
from tidings.core.message_feed import get_min_position

_LAYOUT = struct.Struct(">qq5s")  # position, since, checksum


class PollCursor(NamedTuple):
    position: int = 0  # the last position that the client has read
    since: int = 0  # Unix milliseconds; messages with an earlier timestamp are skipped

    def skip_to_time(self, since: int) -> PollCursor:
        return PollCursor(max(self.position, get_min_position(since)), max(self.since, since))

    def skip_to_position(self, position: int) -> PollCursor:
        return PollCursor(max(self.position, position), self.since)


def encode_cursor(cursor: PollCursor, owner: str) -> str:
    """Encode `cursor` with a checksum, so that a corrupted cursor or another owner's cursor is rejected."""
    return urlsafe_b64encode(_LAYOUT.pack(*cursor, hash_parts(owner, *map(str, cursor)))).decode()


def decode_cursor(text: str, owner: str) -> PollCursor:
    with suppress(ValueError, struct.error):
        cursor = PollCursor(*_LAYOUT.unpack(urlsafe_b64decode(text))[:2])
        if encode_cursor(cursor, owner) == text and 0 <= get_min_position(cursor.since) <= cursor.position:
            return cursor
    raise RequestError("INVALID_CURSOR", "`cursor` must be a `nextCursor` of this project's messages.")
