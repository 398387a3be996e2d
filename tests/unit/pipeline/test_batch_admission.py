"""How the head and deferred tenants share a full stage."""

import asyncio
from types import SimpleNamespace

from tidings.pipeline.batch_admission import BatchAdmission
from tidings.pipeline.deferral import SplitRecord


async def test_the_head_passes_a_full_stage_by_one_batch_for_each_deferred_batch():
    capacity, admitted = asyncio.Semaphore(1), []
    admission = BatchAdmission(SimpleNamespace(max_batch_cost=10, wait_for_capacity=capacity.acquire))

    async def read_batches(name, count, cost):
        for _ in range(count):
            await admission.wait_for_capacity([SplitRecord(None, [(name, cost, None)], name == "deferred")])
            admitted.append(name)

    readers = asyncio.gather(read_batches("deferred", 3, 10), read_batches("head", 3, 5))
    await asyncio.sleep(0)
    assert admitted == ["deferred", "head", "head"]
    for _ in range(3):
        capacity.release()
    await readers
    assert admitted[3:] == ["deferred", "head", "deferred"]
