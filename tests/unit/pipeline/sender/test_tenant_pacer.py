"""The limit on one tenant's requests in an iteration of the event loop."""

import asyncio

from tidings.pipeline.sender.tenant_pacer import MAX_STARTS_PER_ITERATION, TenantPacer


async def start_request(pacer, tenant, started, name):
    has_waited = False
    while not pacer.try_acquire(tenant, has_waited):
        await pacer.wait_for_turn(tenant)
        has_waited = True
    started.append(name)


async def test_a_burst_starts_in_order_over_several_iterations_and_another_tenant_does_not_wait():
    pacer, started = TenantPacer(), []
    tasks = [asyncio.create_task(start_request(pacer, "burst", started, index)) for index in range(200)]
    while len(started) < len(tasks):
        previous_count = len(started)
        await asyncio.sleep(0)  # one iteration
        assert len(started) - previous_count <= MAX_STARTS_PER_ITERATION
        assert pacer.try_acquire("other", has_waited=False)
        if len(tasks) < 205:
            tasks.append(asyncio.create_task(start_request(pacer, "burst", started, len(tasks))))
    assert started == list(range(205))


async def test_a_cancelled_waiter_blocks_no_other():
    pacer, started = TenantPacer(), []
    tasks = [asyncio.create_task(start_request(pacer, "burst", started, index)) for index in range(60)]
    await asyncio.sleep(0)
    for task in tasks[20:50]:
        task.cancel()
    await asyncio.wait(tasks)
    assert started == [*range(20), *range(50, 60)]
