"""Completes the requests that are in flight when a sender's partitions are revoked.

The last checkpoint stores a backlog row for each request. The row becomes due only after the request's
timeout. So the next owner can start immediately without sending a duplicate. This process then records each
result, and deletes or reschedules the row.
"""

import asyncio
from collections.abc import Mapping

from tidings.core import clock
from tidings.core.events import DeliveryUpdate
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.pipeline.sender.backlog_writer import BacklogWriter
from tidings.pipeline.sender.journal import Journal
from tidings.pipeline.sender.state import PendingDelivery
from tidings.storage import backlog, backlog_events, backlog_order
from tidings.storage.pool import Pool, transaction

# After a request's deadline, this process has this much time to store the result.
RESULT_WRITE_MARGIN_MS = 3 * clock.SECOND_MS


class Handover:
    def __init__(
        self, journal: Journal, writer: BacklogWriter, deadlines: Mapping[PendingDelivery, int]
    ) -> None:
        """`deadlines` maps each delivery in flight to its request's deadline, in Unix milliseconds."""
        self._journal, self._unfinished_count = journal, len(deadlines)
        self._results: list[DeliveryUpdate | None] = []
        self._has_results = asyncio.Event()
        for pending, deadline in deadlines.items():
            writer.reschedule(pending, deadline + RESULT_WRITE_MARGIN_MS)

    def record_result(self, update: DeliveryUpdate | None) -> None:
        """`update` is None if the request produced no attempt. The backlog row then stays unchanged."""
        if update:
            self._journal.write_update(update)
        self._results.append(update)
        self._has_results.set()

    async def store_results(self, pool: Pool, producer: BufferedProducer) -> None:
        """Apply each result to the backlog, until every request has ended.

        Call this after the last checkpoint has committed.
        """
        while self._unfinished_count:
            await self._has_results.wait()
            self._has_results.clear()
            updates = [update for update in self._results if update]
            self._unfinished_count -= len(self._results)
            self._results.clear()
            write_transitions = self._journal.take_transitions()
            await producer.flush()  # write the journal before the backlog, as a checkpoint does
            finished = [(update.endpoint, update.id, update.run) for update in updates if not update.next_at]
            schedules = [
                backlog.Schedule(update.endpoint, update.id, update.run, update.attempts, update.next_at)
                for update in updates
                if update.next_at
            ]
            await backlog.reschedule_rows(pool, schedules)
            async with transaction(pool) as tx:
                # Write only the health transitions. The next owner now writes the `endpoint_health` rows.
                if write_transitions:
                    await write_transitions(tx)
                await backlog_order.enqueue_changed_keys(
                    tx, [(update.endpoint, update.id) for update in updates]
                )
                await backlog_events.enqueue_cleanup(tx, (await backlog.delete_rows(tx, finished)).event_keys)
