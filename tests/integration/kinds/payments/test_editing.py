"""`PATCH /v1/webhooks/{id}` and the dashboard's edit form."""

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.payment_webhooks import is_signed_with


async def test_an_edit_keeps_the_secret_and_a_new_origin_needs_approval(engine, tenant, receiver):
    mock, moved_mock = receiver.create_endpoint(), receiver.create_endpoint(own_origin=True)
    webhook = await tenant.create_payment_webhook(receiver.create_endpoint())
    path, changes = (
        f"/v1/webhooks/{webhook['id']}",
        {"name": "New", "url": mock.url, "headers": {"X-Key": "k"}},
    )
    for api, body, expected in [
        (tenant.key, changes, (400, "INVALID_REQUEST")),
        (tenant.key, changes | {"version": 7}, (409, "VERSION_CONFLICT")),
        (tenant.key, {"version": 1, "timeoutSeconds": 5}, (400, "INVALID_REQUEST")),
        (await tenant.create_api_key("other"), changes | {"version": 1}, (404, "NOT_FOUND")),
    ]:
        assert (await api.call("PATCH", path, body)).status_and_code == expected
    edited = await tenant.key.patch(path, changes | {"version": 1})
    assert (edited["name"], edited["version"], edited["headerNames"]) == ("New", 2, ["X-Key"])
    await engine.publish("payments", tenant.build_payment())
    [request] = await mock.wait_for_requests()
    assert is_signed_with(webhook["secret"], request)
    assert request.headers["X-Key"] == "k"

    moved = await tenant.key.patch(path, {"version": 2, "url": moved_mock.url, "headers": {}})
    assert moved["deliveryStatus"] == "awaiting-activation"
    await engine.publish("payments", tenant.build_payment("pay_2"))
    await tenant.wait_for_deliveries(webhook, "skipped", 1)
    await engine.operator.post("/admin/v1/origins", {"origin": moved_mock.origin})
    await engine.publish("payments", tenant.build_payment("pay_3"))
    [request] = await moved_mock.wait_for_requests()
    assert b"pay_3" in request.body


async def test_the_dashboard_edits_a_payment_webhook(engine, tenant, receiver):
    webhook, mock = (
        await tenant.create_payment_webhook(receiver.create_endpoint()),
        receiver.create_endpoint(),
    )
    client, path = (
        DashboardClient(engine),
        f"{get_section_path(tenant, 'payments')}/endpoints/{webhook['id']}",
    )
    async with client.http:
        await client.get(await create_sign_in_link(engine, tenant.user_id))
        assert f"{path}/edit" in (await client.get(path)).html
        assert 'value="Payments"' in (await client.get(f"{path}/edit")).html
        await client.submit(f"{path}/edit", name="Bank", url=mock.url, headers="X-Key: k")
    edited = await tenant.key.get(f"/v1/webhooks/{webhook['id']}")
    assert (edited["name"], edited["url"], edited["headerNames"]) == ("Bank", mock.url, ["X-Key"])
    assert edited["policy_id"] == "default"
