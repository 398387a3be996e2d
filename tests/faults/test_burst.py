"""One tenant's burst is deferred behind other tenants' records, and survives a crash meanwhile."""

from tests.support.waiting import wait_until

PAYMENT_COUNT, STEP_COUNT = 400, 20
EVENT_COUNT = PAYMENT_COUNT * STEP_COUNT


async def test_another_tenant_overtakes_a_burst_that_keeps_its_order_across_a_crash(new_engine, receiver):
    engine = await new_engine(partitions=2)
    await engine.start("api")
    bursting_tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    mock_endpoint = receiver.create_endpoint()
    await bursting_tenant.create_payment_webhook(mock_endpoint)
    await other_tenant.create_payment_webhook(mock_endpoint)
    records = [
        bursting_tenant.build_payment(
            f"pay_{index}", ("submitted", "requires_attention")[step % 2], data={"step": step + 1}
        )
        for step in range(STEP_COUNT)
        for index in range(PAYMENT_COUNT)
    ]
    # All in one partition, from which about half are forwarded.
    await engine.produce("payments", *records, other_tenant.build_payment("pay_other", data={"step": 1}))

    await engine.start("sequencer", "fanout", "sender", "projector")
    await mock_endpoint.wait_for_requests(where=lambda request: b"pay_other" in request.body)
    payment_ids = [request.json["data"]["paymentId"] for request in mock_endpoint.requests]
    assert payment_ids.index("pay_other") < EVENT_COUNT / 2
    await mock_endpoint.wait_for_requests(PAYMENT_COUNT)
    engine.kill()
    assert len(mock_endpoint.requests) < EVENT_COUNT
    await engine.start()

    async def is_history_complete():
        rows = await engine.db.fetch("select state, count(*) from deliveries group by state")
        return dict(map(tuple, rows)) == {"delivered": EVENT_COUNT + 1}

    await wait_until(is_history_complete, interval=0.2)
    bodies = {request.body for request in mock_endpoint.requests}
    assert len(bodies) == len({request.id for request in mock_endpoint.requests}) == EVENT_COUNT + 1
    assert all(request.json["version"] == request.json["data"]["step"] for request in mock_endpoint.requests)
    await wait_until(lambda: engine.db.fetchval("select bool_and(tenant_cursors = '{}') from checkpoints"))
