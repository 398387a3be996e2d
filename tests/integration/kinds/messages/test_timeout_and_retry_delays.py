"""The `timeoutSeconds` and `retryDelays` options of a message endpoint."""

import asyncio
import time

import pytest

from tests.support.outcomes import get_attempts, wait_for_terminal_deliveries
from tests.support.receiver import HANG
from tests.support.waiting import wait_until
from tidings.supervisor import KILL_DELAY_SECONDS, get_shutdown_timeout_seconds

WEEK_SECONDS = 7 * 86400


async def test_an_endpoint_has_its_own_timeout_and_retry_schedule(engine, receiver):
    tenant = await engine.create_tenant()
    mocks = [receiver.create_endpoint(default_response=response) for response in (HANG, 500, 500)]
    no_retry, one_retry, default = await asyncio.gather(
        tenant.create_message_endpoint(mocks[0], timeoutSeconds=1, retryDelays=[]),
        tenant.create_message_endpoint(mocks[1], retryDelays=[1]),
        tenant.create_message_endpoint(mocks[2]),
    )
    assert (no_retry["timeoutSeconds"], no_retry["retryDelays"], default["retryDelays"]) == (1, [], None)
    await engine.publish("messages", tenant.build_message())

    [delivery] = await wait_for_terminal_deliveries(engine, no_retry, 1)
    [attempt] = await get_attempts(engine, delivery)
    assert attempt["error"].startswith("Timed out")
    assert 900 <= attempt["durationMs"] < 15_000  # the default timeout is 15 s
    for endpoint, attempt_count in (one_retry, 2), (default, 3):
        [delivery] = await wait_for_terminal_deliveries(engine, endpoint, 1)
        assert (delivery["reason"], delivery["attempts"]) == ("attempts_exhausted", attempt_count)
    assert mocks[1].requests[1].at - mocks[1].requests[0].at >= 1


async def test_a_value_out_of_range_is_rejected_by_name(engine, receiver):
    tenant, url = await engine.create_tenant(), receiver.create_endpoint().url
    for member, value in [
        ("timeoutSeconds", 0),
        ("timeoutSeconds", 61),
        ("retryDelays", [0.5]),
        ("retryDelays", [1] * 21),
        ("retryDelays", [WEEK_SECONDS, 1]),
    ]:
        response = await tenant.key.call("POST", "/v1/endpoints", {"url": url, member: value})
        assert response.status_and_code == (400, "INVALID_REQUEST")
        assert member in response.json["error"]["message"]
    await tenant.key.post("/v1/endpoints", {"url": url, "timeoutSeconds": 60, "retryDelays": [WEEK_SECONDS]})


@pytest.mark.slow
async def test_a_graceful_stop_waits_for_a_request_with_the_maximum_timeout(new_engine, receiver):
    engine = await new_engine()
    run = await engine.start()
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(HANG)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, timeoutSeconds=60)
    await engine.publish("messages", tenant.build_message())
    [request] = await mock_endpoint.wait_for_requests()

    run.process.terminate()
    await wait_until(lambda: time.time() > request.at + 57, timeout=60)
    assert mock_endpoint.hanging_count == 1
    mock_endpoint.release()
    stop_seconds = get_shutdown_timeout_seconds("sender") + KILL_DELAY_SECONDS
    await wait_until(lambda: run.process.poll() is not None, timeout=stop_seconds)

    await engine.start()
    [delivery] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    assert (delivery["attempts"], len(mock_endpoint.requests)) == (1, 1)
