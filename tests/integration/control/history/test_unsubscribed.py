"""`trace` shows the endpoints that did not subscribe to an event at its time."""

import asyncio
import json

from tests.support.tenants import make_unique_id


async def test_trace_shows_subscriptions_as_they_were_when_the_event_was_published(engine, receiver):
    tenant, record_id, unsubscribed_mock = (
        await engine.create_tenant(),
        make_unique_id("r"),
        receiver.create_endpoint(),
    )
    narrowed, widened, deleted_later, deleted_earlier = await asyncio.gather(
        tenant.create_message_endpoint(receiver.create_endpoint()),
        *(tenant.create_message_endpoint(unsubscribed_mock, types=["user.*"]) for _ in range(3)),
    )
    await tenant.key.delete(f"/v1/endpoints/{deleted_earlier['id']}")
    record = json.dumps(tenant.build_message(id=record_id)).encode()
    [event] = (await engine.run_cli_json("publish", "messages", "-", "--wait", stdin=record))["events"]
    expected = {
        narrowed["id"]: "delivered",
        widened["id"]: "not_subscribed",
        deleted_later["id"]: "not_subscribed",
    }
    assert {item["endpointId"]: item["reason"] or item["state"] for item in event["deliveries"]} == expected

    await asyncio.gather(
        tenant.key.patch(f"/v1/endpoints/{narrowed['id']}", {"types": ["user.*"]}),
        tenant.key.patch(f"/v1/endpoints/{widened['id']}", {"types": ["invoice.*"]}),
        tenant.key.delete(f"/v1/endpoints/{deleted_later['id']}"),
        tenant.create_message_endpoint(unsubscribed_mock, types=["user.*"]),
    )
    skipped = next(item for item in event["deliveries"] if item["endpointId"] == widened["id"])
    assert (skipped["state"], skipped["origin"], skipped["attempts"]) == ("skipped", receiver.origin, [])
    for id_ in record_id, skipped["id"]:
        assert (await engine.operator.get(f"/admin/v1/trace/{id_}"))["events"] == [event]
    assert not unsubscribed_mock.requests
