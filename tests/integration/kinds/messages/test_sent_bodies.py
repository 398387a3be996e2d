"""History shows the body that each attempt sent, whatever the endpoint's format is now."""

import pytest

from tests.support.waiting import wait_until


@pytest.mark.parametrize(("before", "after"), [(None, "svix"), ("svix", None)])
async def test_changing_the_format_does_not_change_a_delivered_body(engine, receiver, before, after):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, format=before)
    await engine.publish("messages", tenant.build_message(data={"total": 1}))
    [delivery] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"format": after})
    sent_body = mock_endpoint.requests[0].body.decode()
    assert (await tenant.key.get(f"/v1/deliveries/{delivery['id']}"))["body"] == sent_body
    [event] = (await engine.operator.get(f"/admin/v1/trace/{delivery['id']}?body=true"))["events"]
    assert event["deliveries"][0].get("body", event["body"]) == sent_body


async def test_an_attempt_in_an_earlier_format_shows_its_own_body(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(500, 500, 500)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message(data={"total": 1}))
    [delivery] = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"format": "svix"})
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/replay", {"since": "2020-01-01T00:00:00Z"})

    async def get_delivered():
        detail = await tenant.key.get(f"/v1/deliveries/{delivery['id']}")
        return detail["state"] == "delivered" and detail

    detail = await wait_until(get_delivered)
    bodies = [attempt.get("body", detail["body"]) for attempt in detail["attempts"]]
    assert bodies == [request.body.decode() for request in mock_endpoint.requests]
    assert bodies[0] != bodies[-1]
