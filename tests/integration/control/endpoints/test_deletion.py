"""What is removed together with an endpoint."""

from tidings.control.cancellation.pause import pause_deliveries
from tidings.runtime import Runtime
from tidings.storage import pauses


async def test_deleting_an_endpoint_removes_its_pause_and_no_other(engine, tenant, receiver):
    deleted, kept = [
        (await tenant.create_message_endpoint(receiver.create_endpoint()))["id"] for _ in range(2)
    ]
    runtime = Runtime(engine.settings, engine.db, engine.settings.partitions)

    async def list_paused_ids():
        return {row["scope"] for row in await pauses.list_active_pauses(engine.db)} & {deleted, kept}

    for endpoint_id in deleted, kept:
        await pause_deliveries(runtime, endpoint=endpoint_id)
    await tenant.key.delete(f"/v1/endpoints/{deleted}")
    assert await list_paused_ids() == {kept}
    await tenant.key.delete(f"/v1/endpoints/{kept}")
    assert await list_paused_ids() == set()
