"""A replay to an ordered endpoint keeps each key's order, across the job's steps."""

from tests.support.replays import ALL_TIME, RETRY_MUCH_LATER, wait_for_job, wait_for_scheduled_retries


def get_sequences(requests):
    return [request.json["sequence"] for request in requests]


async def test_events_of_one_millisecond_are_replayed_in_order_over_several_steps(engine, receiver):
    tenant, mock_endpoint, count = await engine.create_tenant(), receiver.create_endpoint(), 30
    endpoint = await tenant.create_message_endpoint(mock_endpoint, ordered=True)
    await engine.publish("messages", *[tenant.build_message(key="a")] * count)
    deliveries = await tenant.wait_for_deliveries(endpoint, "delivered", count)
    assert len({delivery["id"][:13] for delivery in deliveries}) < count / 2  # ids share their timestamp
    request = {"endpoint": endpoint["id"], "states": ["delivered"], "rate": 20, "yes": True}
    await engine.operator.post("/admin/v1/replays", request)
    assert get_sequences(await mock_endpoint.wait_for_requests(2 * count)) == [*range(1, count + 1)] * 2


async def test_a_replay_brings_the_first_retry_forward_and_the_blocked_deliveries_follow(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(RETRY_MUCH_LATER)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, ordered=True)
    await engine.publish("messages", *[tenant.build_message(key="a")] * 4)
    await wait_for_scheduled_retries(engine, endpoint, 1)
    await tenant.wait_for_deliveries(endpoint, "pending", 4)
    job = await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/replay", ALL_TIME)
    await wait_for_job(tenant.key, job, {"delivered": 4})
    assert get_sequences(mock_endpoint.requests) == [1, 1, 2, 3, 4]
