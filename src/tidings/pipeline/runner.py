"""Runs a stateful stage: partition assignment, consumption, checkpoints and revocation.

A stage's state and offsets are committed in one transaction, after the broker has acknowledged every output
up to those offsets. So a crash can duplicate outputs, but cannot lose them. The transaction also fences a
stale owner. After a database restore, the stage replays from the restored checkpoints.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

import structlog
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError

from tidings.core.offsets import Checkpoint, PartitionId
from tidings.kafka import clients
from tidings.kafka.fetch_watchdog import FetchWatchdog
from tidings.kafka.reader import open_reader
from tidings.pipeline import deferral
from tidings.pipeline.batch_admission import BatchAdmission
from tidings.pipeline.deferral import SplitRecord
from tidings.pipeline.deferred_reader import DeferredReader
from tidings.pipeline.head_reader import HeadReader
from tidings.pipeline.stage import SnapshotWriter, Stage
from tidings.settings import Settings
from tidings.storage.availability import retry_while_blocked
from tidings.storage.checkpoints import Assignment
from tidings.storage.pool import Pool, transaction
from tidings.tasks import run_until_first_completes
from tidings.telemetry import heartbeat

IDLE_CHECKPOINT_INTERVAL_SECONDS = 2.0  # an idle stage commits only to advance its watermark
GROUP_COMMIT_INTERVAL_SECONDS = 5.0
DRAIN_TIMEOUT_SECONDS = 3.0
# The runner stops reading while a checkpoint takes longer than this. The pause bounds the unsaved state.
MAX_CHECKPOINT_DELAY_SECONDS = 30.0

log = structlog.get_logger()


def _get_offsets(checkpoint: Checkpoint) -> object:
    return checkpoint.next_offset, checkpoint.head_offset, checkpoint.tenant_cursors


class Runner(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, stage: Stage, consumer: AIOKafkaConsumer, pool: Pool, settings: Settings) -> None:
        self._stage, self._consumer, self._pool, self._settings = stage, consumer, pool, settings
        self._topics = stage.get_topics(settings)
        self._assignment: Assignment | None = None
        self._partition_ids: dict[TopicPartition, PartitionId] = {}
        self._committed: dict[PartitionId, Checkpoint] = {}
        self._committed_at = 0.0
        self._checkpoint_started_at = inf  # inf while no checkpoint is in progress
        self._rebalance_count = 0  # incremented by each revocation and each assignment
        self._assigned, self._revoked = asyncio.Event(), asyncio.Event()
        self._processing_lock = asyncio.Lock()
        self._checkpoint_lock = asyncio.Lock()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._admission = BatchAdmission(stage)
        self._deferred_reader = DeferredReader(stage, settings, self._process_batch)
        self._head_reader = HeadReader(stage, consumer, self._process_batch, self._deferred_reader)

    async def run(self, stop: asyncio.Event) -> None:
        if (static_partitions := self._stage.static_partitions) is None:
            self._consumer.subscribe(list(self._topics), listener=self)
        else:
            self._consumer.assign(list(static_partitions))
            self.on_partitions_assigned(static_partitions)
        try:
            await run_until_first_completes(
                self._run_consume_loop(),
                self._deferred_reader.run(),
                self._run_checkpoint_loop(),
                self._run_watchdog(),
                self._failure,
                self._wait_for_shutdown(stop),
            )
        except Exception:
            # Skip the checkpoint, but flush the producer, so that less work is repeated after the restart.
            self._assignment = None
            with suppress(Exception):
                await asyncio.wait_for(self._drain_producer(), DRAIN_TIMEOUT_SECONDS)
            raise
        self._checkpoint_lock.release()
        await self._revoke_partitions()

    async def commit_checkpoint(self) -> None:
        """Flush the producer, then commit state and offsets, so that a crash cannot lose outputs."""
        async with self._checkpoint_lock:
            if (assignment := self._assignment) is None:
                return
            write_snapshot = self._stage.take_snapshot()
            checkpoints = self._get_committable_checkpoints(assignment)
            if not write_snapshot and self._can_skip_checkpoint(checkpoints):
                return
            self._checkpoint_started_at = monotonic()
            try:
                if self._stage.producer:
                    await self._stage.producer.flush()
                await self._retry_while_blocked(
                    partial(self._commit_transaction, assignment, checkpoints, write_snapshot)
                )
            except BaseException:
                self._assignment = None  # prevent later checkpoints, which would lack this snapshot
                raise
            finally:
                self._checkpoint_started_at = inf
            assignment.increment_epochs()
            self._committed, self._committed_at = checkpoints, monotonic()
            self._stage.on_checkpoint_committed()

    async def _commit_transaction(
        self,
        assignment: Assignment,
        checkpoints: dict[PartitionId, Checkpoint],
        write_snapshot: SnapshotWriter | None,
    ) -> None:
        async with transaction(self._pool) as tx:
            await assignment.save_checkpoints(tx, checkpoints)
            if write_snapshot:
                await write_snapshot(tx)

    def _get_committable_checkpoints(self, assignment: Assignment) -> dict[PartitionId, Checkpoint]:
        return {
            partition_id: deferral.build_stored_checkpoint(
                current, self._stage.get_uncommitted_offsets(partition_id)
            )
            for partition_id, current in assignment.checkpoints.items()
        }

    def _can_skip_checkpoint(self, checkpoints: dict[PartitionId, Checkpoint]) -> bool:
        return monotonic() - self._committed_at < IDLE_CHECKPOINT_INTERVAL_SECONDS and all(
            _get_offsets(checkpoint) == _get_offsets(self._committed[partition_id])
            for partition_id, checkpoint in checkpoints.items()
        )

    async def _run_checkpoint_loop(self) -> None:
        while True:
            self._record_heartbeat("checkpoint")
            await asyncio.sleep(self._stage.checkpoint_interval_seconds)
            await self.commit_checkpoint()

    async def _wait_for_shutdown(self, stop: asyncio.Event) -> None:
        await stop.wait()
        await self._checkpoint_lock.acquire()  # so that shutdown does not cancel a checkpoint in progress

    async def _run_consume_loop(self) -> None:
        while True:
            await self._assigned.wait()
            rebalance_count = self._rebalance_count
            async with self._processing_lock:
                if rebalance_count == self._rebalance_count:
                    await self._retry_while_blocked(self._initialize_assignment)
            while rebalance_count == self._rebalance_count:
                self._record_heartbeat("reading")
                if assignment := self._assignment:
                    is_assigned = partial(self._is_assigned, rebalance_count)
                    await self._head_reader.read_once(assignment, self._partition_ids, is_assigned)
                else:  # a checkpoint has failed, and its error is about to end this task
                    await asyncio.sleep(self._stage.checkpoint_interval_seconds)

    def _record_heartbeat(self, loop_name: str) -> None:
        if self._stage.reports_health:
            heartbeat.record_heartbeat(loop_name)

    async def _retry_while_blocked(self, operation: Callable[[], Awaitable[None]]) -> None:
        """Run `operation` with `retry_while_blocked`.

        If the stage's `reports_health` is False, `operation` is not retried, because a retry would mark the
        process as not ready.
        """
        await (retry_while_blocked(self._pool, operation) if self._stage.reports_health else operation())

    def _is_assigned(self, rebalance_count: int) -> bool:
        return rebalance_count == self._rebalance_count

    async def _wait_for_slow_checkpoint(self) -> None:
        if monotonic() - self._checkpoint_started_at > MAX_CHECKPOINT_DELAY_SECONDS:
            async with self._checkpoint_lock:
                pass

    async def _initialize_assignment(self) -> None:
        rebalance_count, partition_ids, stage = self._rebalance_count, self._partition_ids, self._stage
        async with open_reader(self._settings) as reader:
            assignment = await stage.acquire_partitions(self._pool, partition_ids.values(), reader)
            # Cancel `loading` if the partitions are revoked. Otherwise the rebalance would wait for it, and
            # the broker would remove this process from the group after the rebalance timeout.
            loading = asyncio.ensure_future(stage.on_partitions_assigned(assignment, reader))
            await run_until_first_completes(loading, self._revoked.wait())
        if loading.cancelled():
            return
        for checkpoint in assignment.checkpoints.values():
            deferral.resume_checkpoint(checkpoint)
        self._assignment, self._committed, self._committed_at = assignment, {}, 0.0
        if rebalance_count == self._rebalance_count:
            for tp, partition_id in partition_ids.items():
                self._consumer.seek(tp, assignment.checkpoints[partition_id].next_offset)
            self._consumer.resume(*partition_ids)
            if stage.reports_health:
                heartbeat.set_not_ready_reason(None)
            log.info("assigned", stage=stage.name, partitions=sorted({tp.partition for tp in partition_ids}))

    async def _process_batch(
        self, assignment: Assignment, batch: list[SplitRecord], advance_offsets: Callable[[], None]
    ) -> bool:
        """Process `batch` and call `advance_offsets` atomically, then return True.

        Returns False without processing `batch` if `assignment` is no longer the current assignment.
        """
        await self._wait_for_slow_checkpoint()
        await self._admission.wait_for_capacity(batch)
        async with self._processing_lock:
            if assignment is not self._assignment:
                return False
            await self._retry_while_blocked(partial(self._stage.process_records, batch))
            advance_offsets()
        self._record_heartbeat("reading")
        return True

    async def _run_watchdog(self) -> None:
        """Detect a stalled consumer, and commit the offsets to the consumer group for monitoring tools."""
        watchdog = FetchWatchdog(self._stage.name)
        while True:
            await asyncio.sleep(GROUP_COMMIT_INTERVAL_SECONDS)
            # A stage that holds `_processing_lock` may be waiting for another service. That is not a stall.
            is_waiting = self._processing_lock.locked() or bool(heartbeat.get_blocking_reasons())
            watchdog.check_progress(
                self._assignment.checkpoints.values() if self._assignment else None, is_waiting
            )
            committed = self._committed if self._stage.static_partitions is None else {}
            if offsets := {
                tp: committed[partition_id].next_offset
                for tp, partition_id in self._partition_ids.items()
                if partition_id in committed
            }:
                with suppress(KafkaError, TimeoutError):
                    await asyncio.wait_for(self._consumer.commit(offsets), GROUP_COMMIT_INTERVAL_SECONDS)

    async def _drain_producer(self) -> None:
        await self._stage.on_partitions_revoked()
        if self._stage.producer:
            await self._stage.producer.flush()

    async def _revoke_partitions(self) -> None:
        async with self._processing_lock:
            if self._assignment:
                await self._stage.on_partitions_revoked()
                await self.commit_checkpoint()
                self._assignment = None

    def _get_partition_id(self, tp: TopicPartition) -> PartitionId:
        return PartitionId(self._topics[tp.topic], tp.partition)

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self._rebalance_count += 1
        self._assigned.clear()
        self._revoked.set()
        try:
            await self._revoke_partitions()
        except Exception as error:  # aiokafka would only log an exception from this callback
            if not self._failure.done():
                self._failure.set_exception(error)

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # Pause before any await. Otherwise aiokafka starts fetching from the group's committed offsets.
        self._consumer.pause(*assigned)
        for tp in assigned:
            self._consumer.seek(tp, 0)
        self._partition_ids = {tp: self._get_partition_id(tp) for tp in assigned}
        self._rebalance_count += 1
        self._revoked.clear()
        self._assigned.set()


async def run_stage(
    stage: Stage, pool: Pool, settings: Settings, stop: asyncio.Event, *background_tasks: Awaitable[None]
) -> None:
    """Run `stage` and `background_tasks` until `stop` is set, the stage fails or a background task ends.

    After `stop` is set, `background_tasks` continue until `stage.on_shutdown` has returned.
    """

    async def consume_until_stopped() -> None:
        await run_until_first_completes(stage.prepare_to_join(), stop.wait())
        if stop.is_set():
            return
        async with clients.open_consumer(settings, stage.name) as consumer:
            await Runner(stage, consumer, pool, settings).run(stop)
        await stage.on_shutdown()

    await run_until_first_completes(
        consume_until_stopped(), *background_tasks, *([stage.producer.run()] if stage.producer else [])
    )
