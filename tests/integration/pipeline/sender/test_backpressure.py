"""How a message receiver's errors and recovery affect its other deliveries."""

import time
from collections import Counter

import pytest

from tests.support.engine import Engine
from tests.support.receiver import HANG
from tests.support.waiting import wait_until
from tidings.supervisor import ROLES


@pytest.fixture(scope="module")
async def engine(servers, receiver):
    async with Engine(servers, receiver, message_retry_delays="3600,3600") as dedicated_engine:
        await dedicated_engine.start(*(role for role in ROLES if role != "sender"))
        await dedicated_engine.start("sender")
        yield dedicated_engine


async def wait_for_stored_retries(engine, endpoint, count, attempt_count=1):
    query = "select count(*) = $2 from backlog where endpoint = $1 and attempts = $3"
    await wait_until(lambda: engine.db.fetchval(query, endpoint["id"], count, attempt_count))


async def test_pending_retries_are_expedited_when_their_receiver_recovers(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(default_response=503)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", *[tenant.build_message() for _ in range(30)])
    await wait_for_stored_retries(engine, endpoint, 30)
    mock_endpoint.default_response = 200
    await engine.publish("messages", tenant.build_message())
    await tenant.wait_for_deliveries(endpoint, "delivered", 31)
    assert len(mock_endpoint.requests) == 61


async def test_a_message_that_always_fails_is_expedited_only_once(engine, receiver):
    tenant, mock_endpoint = (
        await engine.create_tenant(),
        receiver.create_endpoint(default_response=lambda request: request.json["data"]),
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    for round_number in 1, 2:
        await engine.publish("messages", tenant.build_message(data=400), tenant.build_message(data=400))
        await wait_for_stored_retries(engine, endpoint, 2)
        await engine.publish("messages", tenant.build_message(data=200))
        await wait_for_stored_retries(engine, endpoint, 2 * round_number, attempt_count=2)
    assert max(Counter(request.id for request in mock_endpoint.requests).values()) == 2


async def test_a_429_with_retry_after_delays_the_endpoints_other_messages(engine, receiver):
    tenant, mock_endpoint, other_mock = (
        await engine.create_tenant(),
        receiver.create_endpoint((429, {"Retry-After": "3"})),
        receiver.create_endpoint(),
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await tenant.create_message_endpoint(other_mock)
    await engine.publish("messages", tenant.build_message())
    await wait_for_stored_retries(engine, endpoint, 1)
    await engine.publish("messages", tenant.build_message())
    first, second = await mock_endpoint.wait_for_requests(2)
    assert first.id != second.id and second.at - first.at >= 3
    assert other_mock.requests[1].at < second.at


async def test_a_stopping_sender_finishes_its_requests_while_the_next_owner_sends_the_rest(engine, receiver):
    tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    slow_mock, fast_mock = receiver.create_endpoint(default_response=HANG), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(slow_mock)
    await other_tenant.create_message_endpoint(fast_mock)
    stopping_run = engine.runs[-1]
    await engine.publish("messages", *[tenant.build_message() for _ in range(5)])
    await slow_mock.wait_for_requests(5)
    engine.spawn("sender")
    stopping_run.process.terminate()
    await wait_until(
        lambda: engine.db.fetchval(
            "select max(due_at) > $1 from backlog where attempts = 0", time.time() * 1000
        )
    )
    await engine.publish("messages", other_tenant.build_message())
    await fast_mock.wait_for_requests()
    assert slow_mock.hanging_count == 5 and stopping_run.process.poll() is None
    slow_mock.release()
    await wait_until(lambda: stopping_run.process.poll() is not None)
    await tenant.wait_for_deliveries(endpoint, "delivered", 5)
    assert not await engine.db.fetchval("select count(*) from backlog where endpoint = $1", endpoint["id"])
    assert (len(slow_mock.requests), stopping_run.process.returncode) == (5, 0)


async def test_a_410_that_arrives_during_a_handover_disables_the_endpoint(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(default_response=HANG)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message())
    await mock_endpoint.wait_for_requests()
    engine.runs[-1].process.terminate()  # no other sender runs, so none can count the attempt
    query = "select from backlog where endpoint = $1 and due_at > $2"
    await wait_until(lambda: engine.db.fetch(query, endpoint["id"], time.time() * 1000))
    mock_endpoint.release(410)
    query = "select auto_disabled from endpoints where internal_id = $1"
    await wait_until(lambda: engine.db.fetchval(query, endpoint["id"]))
