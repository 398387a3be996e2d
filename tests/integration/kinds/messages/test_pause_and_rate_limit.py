"""A rate limit or a pause delays deliveries, without dropping one or using an attempt."""

import time

import pytest

from tests.support.outcomes import wait_for_terminal_deliveries
from tests.support.waiting import wait_until
from tidings.storage import config_cache

MIB = 1024 * 1024


async def test_a_rate_limit_spaces_requests_out_and_each_is_delivered_at_its_first_attempt(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, rateLimit=10)
    started_at = time.time()
    await engine.publish("messages", *(tenant.build_message(data=index) for index in range(60)))
    requests = await mock_endpoint.wait_for_requests(60)
    print(f"60 messages at 10 a second took {requests[-1].at - started_at:.2f} s")
    assert all(request.at - started_at >= index / 10 - 0.02 for index, request in enumerate(requests))
    deliveries = await wait_for_terminal_deliveries(engine, endpoint, 60)
    assert {(delivery["state"], delivery["attempts"]) for delivery in deliveries} == {("delivered", 1)}
    assert sorted(request.json["data"] for request in mock_endpoint.requests) == list(range(60))


async def test_removing_a_rate_limit_releases_the_backlog(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, rateLimit=0.001)
    await engine.publish("messages", *[tenant.build_message()] * 20)
    await wait_until(lambda: has_backlog_count(engine, endpoint, 19))
    assert len(mock_endpoint.requests) == 1
    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"rateLimit": None})
    await mock_endpoint.wait_for_requests(20)


async def test_a_test_event_passes_the_tenants_pause_but_not_the_operators(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    path = f"/v1/endpoints/{endpoint['id']}"
    assert (await tenant.key.post(f"{path}/pause"))["pausedBy"] == ["tenant"]
    await engine.publish("messages", tenant.build_message())
    await tenant.key.post(f"{path}/test")
    [delivered] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    [held] = await tenant.wait_for_deliveries(endpoint, "pending", 1)
    assert (delivered["type"], delivered["holdReason"], held["holdReason"]) == (
        "webhook.test",
        None,
        "paused",
    )

    async with config_cache.config_transaction(engine.db) as tx:
        await tx.execute("insert into pauses (scope) values ($1)", endpoint["id"])
    assert (await tenant.key.get(path))["pausedBy"] == ["tenant", "operator"]
    await tenant.key.post(f"{path}/test")
    await wait_until(lambda: has_backlog_count(engine, endpoint, 2))
    held_deliveries = await tenant.wait_for_deliveries(endpoint, "pending", 2)
    assert [delivery["holdReason"] for delivery in held_deliveries] == ["paused_by_operator"] * 2
    assert [request.json["type"] for request in mock_endpoint.requests] == ["webhook.test"]


async def has_backlog_count(engine, endpoint, count):
    return (
        await engine.db.fetchval("select count(*) from backlog where endpoint = $1", endpoint["id"]) == count
    )


async def create_paused_endpoint(engine, receiver):
    """Return the tenant, a paused endpoint, its mock, and a function that times a delivery to another
    tenant."""
    tenant, mock_endpoint, other_mock = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        receiver.create_endpoint(),
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint, types=["held"])
    assert (await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/pause"))["paused"]
    other = await engine.create_tenant()
    await other.create_message_endpoint(other_mock)

    async def measure_other_tenant_latency():
        started_at, count = time.time(), len(other_mock.requests)
        await engine.publish("messages", other.build_message())
        return (await other_mock.wait_for_requests(count + 1))[-1].at - started_at

    return tenant, endpoint, mock_endpoint, measure_other_tenant_latency


async def fill_backlog(tenant, endpoint, indexes):
    records = [tenant.build_message("held", {"n": index, "padding": "x" * 500}) for index in indexes]
    await tenant.engine.publish("messages", *records)
    await wait_until(
        lambda: has_backlog_count(tenant.engine, endpoint, indexes.stop), timeout=600, interval=0.5
    )


async def resume_and_verify(tenant, endpoint, mock_endpoint, count):
    assert not mock_endpoint.requests
    assert not (await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/resume"))["paused"]
    await wait_until(lambda: len(mock_endpoint.requests) >= count, timeout=600)
    await wait_until(lambda: has_backlog_count(tenant.engine, endpoint, 0))
    assert sorted(request.json["data"]["n"] for request in mock_endpoint.requests) == list(range(count))


async def test_a_paused_endpoint_blocks_no_other_and_gets_its_backlog_on_resume(engine, receiver):
    tenant, endpoint, mock_endpoint, measure_other_tenant_latency = await create_paused_endpoint(
        engine, receiver
    )
    await fill_backlog(tenant, endpoint, range(2000))  # more than the sender keeps in memory
    await measure_other_tenant_latency()
    await resume_and_verify(tenant, endpoint, mock_endpoint, 2000)
    delivered = await tenant.wait_for_deliveries(endpoint, "delivered", 100)
    assert {delivery["attempts"] for delivery in delivered} == {1}


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_100_000_messages_for_a_paused_endpoint_cost_the_sender_no_memory(new_engine, receiver):
    engine = await new_engine()
    run = await engine.start()
    tenant, endpoint, mock_endpoint, measure_other_tenant_latency = await create_paused_endpoint(
        engine, receiver
    )

    def get_sender_memory_mib():
        return sum(worker.memory_info().rss for worker in run.get_workers("sender")) / MIB

    await measure_other_tenant_latency()
    print(
        f"none waiting: {get_sender_memory_mib():.0f} MiB, "
        f"and another endpoint is served in {await measure_other_tenant_latency():.2f} s"
    )
    sizes = []
    for start in range(0, 100_000, 20_000):
        await fill_backlog(tenant, endpoint, range(start, start + 20_000))
        sizes.append(get_sender_memory_mib())
        print(f"{start + 20_000} waiting: {sizes[-1]:.0f} MiB, {await measure_other_tenant_latency():.2f} s")
    # The first 20,000 fill the sender's buffers. The bodies of the rest come to about 50 MiB.
    assert 0 < sizes[-1] < sizes[0] + 20
    started_at = time.time()
    await resume_and_verify(tenant, endpoint, mock_endpoint, 100_000)
    print(f"all delivered in {time.time() - started_at:.0f} s: {get_sender_memory_mib():.0f} MiB")
