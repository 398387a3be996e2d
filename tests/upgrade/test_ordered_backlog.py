"""`ordered` applies to the deliveries that the earlier release left in the backlog."""

import pytest

from tests.support.order_checker import OrderChecker
from tests.support.waiting import wait_until
from tests.upgrade.release import UpgradableEngine, extract_release


@pytest.mark.slow
async def test_stored_deliveries_are_sent_in_order(servers, receiver, tmp_path):
    checker = OrderChecker()
    mock_endpoint = receiver.create_endpoint(default_response=checker.wrap_response())
    async with UpgradableEngine(servers, receiver, extract_release(tmp_path)) as engine:
        await engine.start()
        tenant = await engine.create_tenant()
        path = f"/v1/endpoints/{(await tenant.create_message_endpoint(mock_endpoint))['id']}"
        await tenant.key.post(f"{path}/pause")
        messages = [tenant.build_message(key=key) for _ in range(100) for key in "abc"]
        await engine.publish("messages", *messages)
        await wait_until(lambda: engine.db.fetchval("select count(*) = 300 from backlog"))
        await engine.stop()

        await engine.upgrade()
        await engine.start("api")
        await tenant.key.patch(path, {"ordered": True})
        await tenant.key.post(f"{path}/resume")
        await engine.publish("messages", *messages)
        await engine.start("sequencer", "fanout", "sender")
        await wait_until(lambda: checker.violations or checker.acknowledged_count == 600)
        assert checker.violations == []
