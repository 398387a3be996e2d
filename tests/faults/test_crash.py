"""No record is lost when the engine is killed."""

import asyncio
from collections import defaultdict

from tests.support.waiting import wait_until

PAYMENT_COUNT, STEP_COUNT = 300, 20


async def test_killing_all_roles_under_load_loses_no_event_and_keeps_one_body_per_version(
    new_engine, receiver
):
    engine, mock_endpoint = await new_engine(), receiver.create_endpoint()
    await engine.start()
    tenant = await engine.create_tenant()
    await tenant.create_payment_webhook(mock_endpoint)

    async def publish_payments():
        for step in range(STEP_COUNT):
            event_type = ("submitted", "requires_attention")[step % 2]
            records = [
                tenant.build_payment(f"pay_{index}", event_type, data={"step": step + 1})
                for index in range(PAYMENT_COUNT)
            ]
            await engine.produce("payments", *records, partition=1)  # so most are forwarded

    publish_task = asyncio.create_task(publish_payments())
    await mock_endpoint.wait_for_requests(PAYMENT_COUNT)
    engine.kill()
    assert len(mock_endpoint.requests) < PAYMENT_COUNT * STEP_COUNT
    await engine.start()
    await publish_task
    await wait_until(
        lambda: len({request.id for request in mock_endpoint.requests}) >= PAYMENT_COUNT * STEP_COUNT,
        interval=0.2,
    )

    bodies = defaultdict(set)
    for request in mock_endpoint.requests:
        assert request.json["version"] == request.json["data"]["step"]
        bodies[request.json["data"]["paymentId"], request.json["version"]].add(request.body)
    assert len(bodies) == PAYMENT_COUNT * STEP_COUNT
    assert {len(version_bodies) for version_bodies in bodies.values()} == {1}

    async def is_history_complete():
        rows = await engine.db.fetch("select state, count(*) from deliveries group by state")
        return dict(map(tuple, rows)) == {"delivered": PAYMENT_COUNT * STEP_COUNT}

    await wait_until(is_history_complete)
