"""Shares a stage's capacity between head batches and deferred batches.

HeadReader, the main consumer, submits head batches. DeferredReader submits deferred batches, which contain
the records that HeadReader skipped.
"""

import asyncio

from tidings.pipeline.deferral import SplitRecord, count_costs
from tidings.pipeline.stage import Stage


class BatchAdmission:
    """Decides when a batch may enter the stage.

    A batch normally waits until the stage has capacity. Deferred batches can keep the stage full and would
    then block the head. Each deferred batch therefore resets the head's allowance to `stage.max_batch_cost`.
    Head batches skip the wait until their total cost reaches that allowance.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._lock = asyncio.Lock()  # FIFO, so that HeadReader and DeferredReader alternate when both wait
        # A budget in cost units. Head batches skip the wait while the budget is positive.
        self._head_allowance = 0

    async def wait_for_capacity(self, batch: list[SplitRecord]) -> None:
        is_deferred = batch[0].is_deferred
        if not is_deferred and self._head_allowance > 0:
            self._head_allowance -= count_costs(batch).total()
            return
        async with self._lock:
            await self._stage.wait_for_capacity()
        if is_deferred:
            self._head_allowance = self._stage.max_batch_cost
