"""An end-to-end check that exercises every role."""


async def run_smoke_test(engine):
    """Assert that a record of each kind is delivered after a retry and is in history. Return the tenant."""
    tenant = await engine.create_tenant()
    mock_endpoints = [engine.receiver.create_endpoint(500) for _ in range(3)]
    endpoints = [
        await tenant.create_payment_webhook(mock_endpoints[0]),
        await tenant.create_audit_webhook(mock_endpoints[1]),
        await tenant.create_message_endpoint(mock_endpoints[2]),
    ]
    await engine.publish("payments", tenant.build_payment())
    await engine.publish("audit", tenant.build_audit_record())
    await engine.publish("messages", tenant.build_message(key="k"))
    for endpoint in endpoints:
        await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await tenant.key.post(f"/v1/endpoints/{endpoints[2]['id']}/test")  # relayed by the housekeeper
    await mock_endpoints[2].wait_for_requests(3)
    assert "restarting" not in engine.read_log()
    return tenant
