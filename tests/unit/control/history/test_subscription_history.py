"""When a missing delivery means that its endpoint did not subscribe."""

import pytest
from msgspec.structs import replace

from tests.support.factories import make_endpoint
from tidings.control.history.unsubscribed import SubscriptionHistory
from tidings.core.clock import HOUR_MS
from tidings.core.config import Config, Endpoint
from tidings.core.events import Event
from tidings.kinds.audit.kind import AUDIT

NOW = 1_800_000_000_000
EVENT = Event(
    id="e", kind="messages", owner="project:p", type="a", log_append_time=NOW, created_at=NOW, body=b""
)


@pytest.mark.parametrize(
    ("type_", "changed_at", "routed_ids", "watermark", "expected"),
    [
        ("b", None, [], NOW, False),  # the fan-out may not have read the event
        ("b", None, ["other"], NOW, True),
        ("b", None, [], NOW + 1, True),
        ("b", None, ["endpoint"], NOW + 1, False),
        ("a", None, ["other"], NOW + HOUR_MS, False),  # subscribed throughout
        ("a", NOW + 1, [], NOW + 1, True),
        ("b", NOW + 1, ["other"], NOW, False),  # it may have subscribed until the change
        ("a", NOW - 1, ["other"], NOW + 1, False),
        ("a", NOW - 1, [], NOW + HOUR_MS, True),  # clock skew
        ("a", NOW - HOUR_MS, [], NOW + HOUR_MS, False),
    ],
)
def test_a_delivery_that_may_be_in_transit_is_not_reported(
    type_, changed_at, routed_ids, watermark, expected
):
    members = {
        "kind": "messages",
        "owner": "project:p",
        "url": "",
        "origin": "",
        "encrypted_credentials": b"",
    }
    endpoint = Endpoint(internal_id="endpoint", id="ep", types=frozenset([type_]), **members)
    history = SubscriptionHistory(Config())
    history.add_endpoint(endpoint, changed_at, None)
    assert history.find_unsubscribed_endpoints(EVENT, routed_ids, watermark) == [endpoint] * expected


@pytest.mark.parametrize(("watermark", "expected"), [(NOW + 1, False), (NOW + HOUR_MS, True)])
def test_a_row_with_another_skip_reason_may_be_in_transit_after_the_watermark(watermark, expected):
    event = replace(EVENT, kind="audit", owner="organization:o", type="unknown.operation")
    endpoint = make_endpoint(AUDIT, "organization:o", types=["release.create"])
    history = SubscriptionHistory(Config())
    history.add_endpoint(endpoint, None, None)
    assert history.find_unsubscribed_endpoints(event, [], watermark) == [endpoint] * expected
