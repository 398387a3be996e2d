"""Audit webhook tests that need their own engine: another brand, late workers or other retry delays."""

import time
import uuid

import pytest

from tests.support.audit_owners import OWNER_TYPES, AuditOwner
from tests.support.outcomes import get_outcomes, has_valid_signature
from tests.support.receiver import HANG
from tests.support.waiting import wait_until

WORKERS = "sequencer", "fanout", "sender", "projector", "housekeeper"


async def test_events_from_while_a_webhook_was_disabled_are_not_sent_by_workers_that_start_later(
    new_engine, receiver
):
    engine, mock_endpoint = await new_engine(), receiver.create_endpoint()
    await engine.start("api")
    owner = await AuditOwner.create(engine)
    webhook = await owner.create_webhook(mock_endpoint)
    for _ in range(2):
        await owner.update_webhook(webhook, enabled=False)
        await engine.produce("audit", *[owner.build_record()] * 3)
        await owner.update_webhook(webhook, enabled=True)
    await engine.produce("audit", owner.build_record(uid="after"))
    await engine.start(*WORKERS)
    reasons = [reason for name, reason in await get_outcomes(engine, webhook, 7) if name == "app.create"]
    assert reasons == ["before_enabled"] * 6 + ["delivered"]
    assert [request.id for request in mock_endpoint.requests] == ["msg_audit_after"]


def build_expected_test_event(owner_type, uid, time_ms):
    user = {"name": "Shorebird", "type_id": 3, "type": "System"}
    metadata = {"version": "1.9.0", "uid": uid, "product": {"name": "Shorebird", "vendor_name": "Shorebird"}}
    is_organization = owner_type == "organization"
    return {
        "class_uid": 6003,
        "category_uid": 6,
        "activity_id": 99,
        "type_uid": 600399,
        "severity_id": 1,
        "status_id": 1,
        "time": time_ms,
        "metadata": metadata | ({"tenant_uid": "1234"} if is_organization else {}),
        "api": {"operation": "webhook.test"},
        "actor": {"user": user | ({"org": {"uid": "1234"}} if is_organization else {})},
        "src_endpoint": {"name": "unknown"},
        "unmapped": {} if is_organization else {"enterprise_id": "1234"},
    }


async def test_the_brand_appears_in_test_events_and_headers(new_engine, receiver):
    engine = await new_engine(brand="Shorebird")
    await engine.start()
    for owner_type in OWNER_TYPES:
        owner, mock_endpoint = (
            AuditOwner(engine, owner_type, "1234", "operator", engine.operator),
            receiver.create_endpoint(),
        )
        await owner.register(**{"plan": "business"} if owner_type == "organization" else {})
        webhook = await owner.create_webhook(
            mock_endpoint, ["release.create" if owner_type == "organization" else "app.create"]
        )
        started_at = time.time()
        await owner.send_test_event(webhook)
        [request] = await mock_endpoint.wait_for_requests()
        uid, time_ms = str(uuid.UUID(request.json["metadata"]["uid"])), request.json["time"]
        assert request.json == build_expected_test_event(owner_type, uid, time_ms)
        assert int(started_at) <= time_ms // 1000 <= int(request.headers["webhook-timestamp"]) <= request.at
        assert request.headers["User-Agent"] == "Shorebird-Webhook/1.0"
        assert request.headers["Content-Type"] == "application/json"
        assert request.id == f"msg_ping_{uid}"
        assert has_valid_signature(webhook["secret"], request)


@pytest.mark.parametrize(
    ("retry_delays", "attempt_count"),
    [("0.1", 2), pytest.param(None, 6, marks=[pytest.mark.slow, pytest.mark.timeout(1000)])],
    ids=["one retry", "default retries"],
)
async def test_a_hanging_receiver_is_disabled_while_new_events_keep_arriving(
    new_engine, receiver, retry_delays, attempt_count
):
    engine, mock_endpoint = (
        await new_engine(audit_retry_delays=retry_delays),
        receiver.create_endpoint(default_response=HANG),
    )
    await engine.start()
    owner = await AuditOwner.create(engine)
    webhook = await owner.create_webhook(mock_endpoint)

    async def is_auto_disabled():
        await owner.publish(*["app.create"] * 5)  # more than the receiver is ever sent in that time
        return (await owner.wait_for_webhook(webhook))["autoDisabled"]

    await wait_until(
        is_auto_disabled, timeout=attempt_count * 100 + 200 * (retry_delays is None), interval=0.5
    )
    await owner.wait_for_webhook(webhook, enabled=False, consecutiveFailures=25)

    async def list_dead_deliveries():
        deliveries = (await engine.operator.get("/v1/deliveries", endpointId=webhook["id"], state="dead"))[
            "items"
        ]
        return len(deliveries) >= 25 and deliveries

    deliveries = await wait_until(list_dead_deliveries)
    assert {delivery["attempts"] for delivery in deliveries} == {attempt_count}
