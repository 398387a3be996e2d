"""Builds the test event for a message endpoint."""

import msgspec
from msgspec import Raw

from tidings.core.clock import format_rfc3339
from tidings.core.config import Config, Endpoint
from tidings.core.events import Event
from tidings.kinds.messages.record import NAME
from tidings.kinds.messages.reducer import MessageBody
from tidings.kinds.test_event import TEST_EVENT_TYPE, create_test_event


def build_test_event(endpoint: Endpoint, config: Config, now_ms: int) -> Event:
    """Return a message of type `webhook.test` whose `data` contains the endpoint's id."""
    data = Raw(msgspec.json.encode({"endpointId": endpoint.id}))
    return build_example_event(endpoint, TEST_EVENT_TYPE, data, now_ms)


def build_example_event(endpoint: Endpoint, event_type: str, data: Raw, now_ms: int) -> Event:
    """Return a test message with `event_type` and `data`, addressed only to `endpoint`."""

    def render_test_body(event_id: str) -> Raw:
        body = MessageBody(id=event_id, type=event_type, timestamp=format_rfc3339(now_ms), data=data)
        return Raw(msgspec.json.encode(body))

    return create_test_event(NAME, endpoint, now_ms, render_test_body, event_type)
