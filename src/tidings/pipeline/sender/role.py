"""The sender stage.

Its checkpoint advances past a delivery once the delivery is finished or stored in the backlog, so a slow
receiver never blocks a partition.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Collection, Iterable
from itertools import chain
from time import monotonic

import asyncpg

from tidings.core import clock
from tidings.core.events import DeliveryGroup
from tidings.core.ids import get_min_id
from tidings.core.offsets import Cursor, PartitionId
from tidings.egress.client import Client
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.codecs import decode_delivery_groups
from tidings.kafka.linger import AdaptiveLinger
from tidings.kafka.reader import Reader, Record
from tidings.pipeline.deferral import (
    Part,
    SplitRecord,
    UncommittedOffsets,
    group_by_cursor,
    interleave_round_robin,
)
from tidings.pipeline.runner import run_stage
from tidings.pipeline.sender import ordering
from tidings.pipeline.sender.backlog_reader import BacklogReader
from tidings.pipeline.sender.dispatcher import Dispatcher
from tidings.pipeline.sender.handover import Handover
from tidings.pipeline.sender.pending_deliveries import MAX_WAITING_SLOTS
from tidings.pipeline.sender.queue_trimming import trim_queue, trim_queues
from tidings.pipeline.sender.state import EndpointState, PendingDelivery, UncommittedRecord, count_slots
from tidings.pipeline.stage import SnapshotWriter, Stage
from tidings.runtime import Runtime
from tidings.storage import backlog
from tidings.storage.checkpoints import Assignment
from tidings.storage.config_cache import ConfigCache
from tidings.storage.history_reader import MAX_ID
from tidings.storage.pool import Connection, Db
from tidings.tasks import iterate_chunks, run_until_first_completes

# If a delivery is unfinished this long after it was read, the next checkpoint stores it in the backlog.
STORE_AFTER_SECONDS = 2.0
JOURNAL_LINGER_SECONDS = 0.04
TRIM_INTERVAL_SECONDS = 0.05


class Sender(Stage):
    name = "sender"
    max_batch_cost = 300  # in the same unit as MAX_WAITING_SLOTS
    burst_cost = MAX_WAITING_SLOTS
    producer: BufferedProducer

    def __init__(self, runtime: Runtime, client: Client, producer: BufferedProducer) -> None:
        self._runtime, self._client, self.producer = runtime, client, producer
        tables = [
            "endpoints",
            "organizations",
            "projects",
            "origins",
            "audit_operations",
            "pauses",
            "markers",
        ]
        self.config_cache = ConfigCache(
            runtime.pool, runtime.settings.brand, tables, self._apply_config, self._verify_ownership
        )
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._assignment: Assignment | None = None
        self._was_blocked = False  # True if `wait_for_capacity` blocked after the last trim
        self._handover: Handover | None = None
        self._saving_handover: Handover | None = None
        self._handover_tasks: set[asyncio.Task[None]] = set()

    async def prepare_to_join(self) -> None:
        await self.config_cache.wait_for_config()

    async def on_partitions_assigned(self, assignment: Assignment, reader: Reader) -> None:
        pool = self._runtime.pool
        partitions = [partition_id.partition for partition_id in assignment.checkpoints]
        self._dispatcher = dispatcher = Dispatcher(
            self._runtime, self._client, self.producer, self.config_cache, self.failure
        )
        self._pending = dispatcher.pending_deliveries
        end_offsets = await reader.get_end_offsets(assignment.checkpoints.keys())
        recovery = ordering.RecoveryProgress(assignment.checkpoints, end_offsets)
        self._backlog_reader = BacklogReader(pool, dispatcher, partitions, recovery.has_caught_up)
        # Keyed by partition, and then by tenant. The tenant key is None unless the records were deferred.
        self._records: dict[int, dict[str | None, deque[UncommittedRecord]]] = {
            partition: defaultdict(deque) for partition in partitions
        }
        # Maps an endpoint's internal id to the last delivery id to revalidate after the next checkpoint.
        # The `_saving_*` attributes hold the values of the snapshot that is being committed.
        self._revalidations: dict[str, str] = {}
        self._saving_revalidations: dict[str, str] = {}
        self._saving_recoveries: set[str] = set()
        await dispatcher.journal.recover_state(pool, reader, assignment.checkpoints)
        async for summaries in iterate_chunks(await backlog.summarize_endpoints(pool, partitions)):
            for summary in summaries:
                self._restore_endpoint(summary)
        self._assignment = assignment  # enables `_apply_config`
        try:
            async for internal_ids in iterate_chunks(list(self._pending.endpoints)):
                self._apply_config(internal_ids)
        except asyncio.CancelledError:
            self._assignment = None
            raise
        dispatcher.start_suspension_detection()
        self._background_task = self._start_task(
            run_until_first_completes(self._backlog_reader.run(), self._trim_queues())
        )

    def _restore_endpoint(self, summary: asyncpg.Record) -> None:
        """Create the state of an endpoint that has backlog rows. `summary` is from `summarize_endpoints`."""
        state = self._pending.get_endpoint(summary["endpoint"])
        self._pending.schedule_fetch(state, summary["due_at"])
        ordering.restore_order(self._pending, state, summary["min_queue"], summary["max_queue"])
        state.validated_generation = summary["generation"]
        # Force revalidation if a row is older than a marker: the previous owner may not have applied it.
        if state.validated_markers and summary["id"] < get_min_id(state.validated_markers.until + 1):
            state.validated_markers = None

    def _start_task(self, work: Awaitable[None]) -> asyncio.Task[None]:
        async def report_failure() -> None:
            try:
                await work
            except Exception as error:
                if not self.failure.done():
                    self.failure.set_exception(error)

        return asyncio.create_task(report_failure())

    async def _verify_ownership(self, db: Db) -> None:
        """Called in each configuration poll, so that a sender that lost its partitions stops sending."""
        if assignment := self._assignment:
            await assignment.verify_ownership(db)

    def _apply_config(self, internal_ids: Collection[str] | None) -> None:
        if self._assignment is None:
            return
        states = self._pending.endpoints
        for internal_id in states.keys() if internal_ids is None else states.keys() & internal_ids:
            if endpoint := self.config_cache.config.endpoints.get(internal_id):
                ordering.set_ordered(self._pending, states[internal_id], endpoint.options.ordered)
            self._pending.configure_endpoint(states[internal_id], self.config_cache.config)
            self._schedule_revalidation(states[internal_id])
        self._pending.refill_needed.set()
        self._dispatcher.start_requests()

    def _schedule_revalidation(self, state: EndpointState) -> None:
        """Schedule revalidation of the backlog rows if the endpoint's generation or markers changed."""
        config = self.config_cache.config
        endpoint = config.endpoints.get(state.internal_id)
        generation = endpoint.generation if endpoint else -1
        markers = (
            config.markers.summarize_for_endpoint(state.internal_id, endpoint.owner) if endpoint else None
        )
        if generation != state.validated_generation:
            self._revalidations[state.internal_id] = MAX_ID
        elif markers and markers != state.validated_markers:
            self._revalidations[state.internal_id] = max(
                get_min_id(markers.until + 1), self._revalidations.get(state.internal_id, "")
            )
        state.validated_generation, state.validated_markers = generation, markers

    async def wait_for_capacity(self) -> None:
        while self._assignment and self._pending.is_full:
            self._was_blocked = True
            self._pending.has_capacity.clear()
            await self._pending.has_capacity.wait()

    def get_free_capacity(self) -> float:
        return MAX_WAITING_SLOTS - self._pending.kafka_slot_count

    def split_record(self, record: Record) -> list[Part]:
        return [
            (group.event.owner, count_slots(group.event) * (len(group.endpoints) or 1), group)
            for group in decode_delivery_groups(record.value or b"[]")
        ]

    def interleave_records(self, partitions: Iterable[list[SplitRecord]]) -> Iterable[SplitRecord]:
        """Interleave the records of `partitions` round robin, so that no partition's endpoints are idle."""
        return interleave_round_robin(partitions)

    async def process_records(self, records: list[SplitRecord]) -> None:
        # Wait for a valid configuration: an expired cache might still hold a deleted cancellation marker.
        await self.config_cache.wait_for_config()
        now = monotonic()
        for split in records:
            record = split.record
            for tenant, groups in group_by_cursor(split).items():
                uncommitted = UncommittedRecord(record.offset, record.timestamp, now)
                self._records[record.partition][tenant].append(uncommitted)
                self._add_deliveries(groups, uncommitted)
        self._dispatcher.start_requests()

    def _add_deliveries(self, groups: list[DeliveryGroup], uncommitted: UncommittedRecord) -> None:
        for group in groups:
            for delivery in group.build_deliveries():
                if not delivery.skipped:
                    state = self._pending.get_endpoint(delivery.endpoint, delivery.event.owner)
                    pending = PendingDelivery(delivery, state, uncommitted.read_at, record=uncommitted)
                    uncommitted.pending_count += 1
                    self._pending.add_from_kafka(pending)
                    if pending.record:
                        uncommitted.deliveries.append(pending)

    async def _trim_queues(self) -> None:
        """Periodically move excess queued deliveries to the backlog, to free memory for other endpoints."""
        pending = self._pending
        while True:
            await asyncio.sleep(TRIM_INTERVAL_SECONDS * (1 if pending.nonempty_endpoints else 4))
            is_blocked, self._was_blocked = self._was_blocked or pending.is_full, False
            trim_queues(pending, is_blocked, monotonic())
            self._dispatcher.start_requests()

    def get_uncommitted_offsets(self, partition_id: PartitionId) -> UncommittedOffsets:
        by_tenant = self._records[partition_id.partition]
        for tenant, records in list(by_tenant.items()):
            while records and not records[0].pending_count:
                records.popleft()
            if not records:
                del by_tenant[tenant]
        return {
            tenant: Cursor(records[0].offset, records[0].timestamp) for tenant, records in by_tenant.items()
        }

    def _store_deliveries_read_before(self, read_at: float) -> None:
        for records in chain.from_iterable(by_tenant.values() for by_tenant in self._records.values()):
            for record in records:
                if record.read_at > read_at:
                    break
                for pending in record.deliveries:
                    if pending.record:
                        self._pending.persist_delivery(pending)

    def take_snapshot(self) -> SnapshotWriter | None:
        pending, journal, now = self._pending, self._dispatcher.journal, monotonic()
        self._store_deliveries_read_before(now - STORE_AFTER_SECONDS)
        self._saving_revalidations, self._revalidations = self._revalidations, {}
        self._saving_recoveries = journal.pop_recovered_endpoints()
        self._saving_handover, self._handover = self._handover, None
        for internal_id in self._saving_revalidations:
            if state := pending.endpoints.get(internal_id):
                trim_queue(pending, state, 0, now)
        ordering.begin_checkpoint(pending)
        self._dispatcher.export_metrics()
        writers = [write for write in (journal.take_snapshot(), pending.backlog.take_snapshot()) if write]
        pending.has_capacity.set()

        async def write_snapshots(tx: Connection) -> None:
            for write in writers:
                await write(tx)

        return write_snapshots if writers or self._saving_revalidations else None

    def on_checkpoint_committed(self) -> None:
        for internal_id, due_at in self._pending.backlog.pop_due_times(clock.get_time_ms()):
            self._pending.schedule_fetch(self._pending.get_endpoint(internal_id), due_at)
        ordering.commit_checkpoint(self._pending)
        for internal_id, last_id in self._saving_revalidations.items():
            self._backlog_reader.schedule_revalidation(internal_id, last_id)
        self._backlog_reader.expedite_retries(self._saving_recoveries)
        if self._pending.due_times or self._saving_revalidations:
            self._pending.refill_needed.set()
        if self._saving_handover:
            task = self._start_task(self._saving_handover.store_results(self._runtime.pool, self.producer))
            self._handover_tasks.add(task)
            task.add_done_callback(self._handover_tasks.discard)

    async def on_partitions_revoked(self) -> None:
        if self._assignment:
            self._assignment = None
            self._background_task.cancel()
            self._pending.has_capacity.set()
            self._handover = await self._dispatcher.close()
            self._store_deliveries_read_before(monotonic())

    async def on_shutdown(self) -> None:
        await asyncio.gather(*self._handover_tasks)


async def run(runtime: Runtime) -> None:
    settings = runtime.settings
    async with clients.open_producer(settings) as producer, Client(settings) as client:
        stage = Sender(
            runtime,
            client,
            BufferedProducer(producer, settings, AdaptiveLinger(min_seconds=JOURNAL_LINGER_SECONDS)),
        )
        await run_stage(
            stage, runtime.pool, settings, runtime.stop, stage.config_cache.run_refresh_loop(), stage.failure
        )
