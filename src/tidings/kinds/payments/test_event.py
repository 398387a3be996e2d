"""Builds the test event for a payment endpoint."""

from msgspec import Raw
from msgspec.structs import replace

from tidings.core.config import Config, Endpoint, split_owner
from tidings.core.events import Event
from tidings.kinds.payments.body import render_body
from tidings.kinds.payments.event_types import NAME
from tidings.kinds.test_event import TEST_EVENT_TYPE, create_test_event


def build_test_event(endpoint: Endpoint, config: Config, now_ms: int) -> Event:
    """Return a payment event of type `webhook.test` that belongs to no payment."""

    def render_test_body(event_id: str) -> Raw:
        _, project_id = split_owner(endpoint.owner)
        data = {"test": True, "endpointId": endpoint.id, "version": 1}
        return render_body(event_id, TEST_EVENT_TYPE, now_ms, project_id, data)

    event = create_test_event(NAME, endpoint, now_ms, render_test_body)
    return replace(event, policy=endpoint.policy_id, version=1)
