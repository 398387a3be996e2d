"""An ordered endpoint keeps each key's order when its sender stops or is killed."""

import random

import pytest

from tests.support.order_checker import OrderChecker
from tests.support.receiver import HANG
from tests.support.waiting import wait_until

KEYS, STEP_COUNT = [f"key-{index}" for index in range(50)], 40


@pytest.mark.slow
async def test_order_holds_through_a_handover_and_a_crash(new_engine, receiver):
    engine, checker, generator = (
        await new_engine(message_retry_delays=",".join(["0.1"] * 20)),
        OrderChecker(),
        random.Random(1),
    )
    runs = engine.spawn("api", "sequencer", "fanout", "housekeeper"), engine.spawn("sender")
    for run in runs:
        await run.wait_until_ready()
    respond = checker.wrap_response(lambda request: 500 if generator.random() < 0.02 else 200)
    mock_endpoint = receiver.create_endpoint(
        checker.wrap_response(lambda request: HANG), default_response=respond
    )
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(mock_endpoint, ordered=True, timeoutSeconds=60)

    async def publish_steps(count):
        await engine.publish(
            "messages", *(tenant.build_message(key=key) for _ in range(count) for key in KEYS)
        )

    # The first request is still in flight when the next owner starts. Its result unblocks its key.
    await publish_steps(5)
    await wait_until(lambda: checker.acknowledged_count == 5 * (len(KEYS) - 1))
    runs[1].process.terminate()
    sender = await engine.start("sender")
    await publish_steps(5)
    await wait_until(lambda: checker.violations or checker.acknowledged_count == 10 * (len(KEYS) - 1))
    assert (checker.violations, mock_endpoint.hanging_count) == ([], 1)
    checker.acknowledged[mock_endpoint.requests[0].json["key"]] = 1
    mock_endpoint.release()
    await wait_until(lambda: checker.violations or checker.acknowledged_count == 10 * len(KEYS), timeout=30)

    await publish_steps(STEP_COUNT - 10)
    await wait_until(lambda: checker.acknowledged_count > 15 * len(KEYS), interval=0.005)
    sender.kill()
    assert checker.acknowledged_count < STEP_COUNT * len(KEYS)
    await engine.start("sender")
    await wait_until(lambda: checker.violations or checker.acknowledged_count == STEP_COUNT * len(KEYS))
    assert checker.violations == []
    await wait_until(
        lambda: engine.db.fetchval("select count(*) = 0 from backlog where endpoint = $1", endpoint["id"])
    )
