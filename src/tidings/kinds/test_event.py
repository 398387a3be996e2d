"""The envelope that all test events share. Each kind builds the body in its own `test_event` module."""

from collections.abc import Callable
from typing import Final
from uuid import uuid4

from msgspec import Raw

from tidings.core.config import Endpoint
from tidings.core.events import Event
from tidings.core.ids import make_time_ordered_id

TEST_EVENT_TYPE: Final = "webhook.test"


def create_test_event(
    kind_name: str,
    endpoint: Endpoint,
    now_ms: int,
    render_body: Callable[[str], Raw],
    event_type: str = TEST_EVENT_TYPE,
) -> Event:
    """Return a new event addressed only to `endpoint`. `render_body` receives the event's id."""
    event_id = make_time_ordered_id(now_ms, str(uuid4()))
    return Event(
        id=event_id,
        kind=kind_name,
        owner=endpoint.owner,
        type=event_type,
        log_append_time=now_ms,
        created_at=now_ms,
        body=render_body(event_id),
        endpoint=endpoint.internal_id,
    )
