"""Builds the test event for an audit endpoint."""

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from tidings.core.config import Config, Endpoint
from tidings.core.events import Event
from tidings.kinds.audit import ocsf
from tidings.kinds.audit.ocsf_body import build_activity
from tidings.kinds.audit.record import NAME, AuditRecord
from tidings.kinds.test_event import TEST_EVENT_TYPE, create_test_event


def build_test_event(endpoint: Endpoint, config: Config, now_ms: int) -> Event:
    """Return an event whose body is an OCSF activity with operation `webhook.test` and the system actor."""

    def render_test_body(event_id: str) -> Raw:
        record = AuditRecord(TEST_EVENT_TYPE)
        activity = build_activity(record, endpoint.owner, event_id, now_ms, ocsf.OTHER, config.brand)
        return Raw(msgspec.json.encode(activity))

    event = create_test_event(NAME, endpoint, now_ms, render_test_body)
    return replace(event, webhook_id=f"msg_ping_{event.id}")
