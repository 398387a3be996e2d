"""Runs the steps of a growth (a partition count increase).

Each step is idempotent, so `migrate` restarts an interrupted growth from the first step.

A higher partition count moves streams and endpoints to other partitions. To preserve their order, no role
uses the new count until all work under the old count is finished or stored in the backlog.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import asyncpg
import structlog

from tidings.control.auditing import write_audit_entries
from tidings.core.activation import MAX_CLOCK_SKEW_MS
from tidings.core.errors import ConfigurationError, FencedError
from tidings.core.offsets import PartitionId
from tidings.core.partition_growth import find_recorded_target
from tidings.growth.backlog_loader import BacklogLoader, apply_journal, move_backlog
from tidings.growth.barriers import BarrierLog, read_high_watermarks
from tidings.growth.drain import drain_stage
from tidings.growth.preconditions import check_preconditions
from tidings.growth.routing import drain_fanout, wait_for_fanout_exit
from tidings.growth.sequencing import drain_sequencer
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.topology import FANOUT_TOPIC, STAGE_TOPICS
from tidings.kafka.writes import PUBLISHER_METADATA_MAX_AGE_SECONDS
from tidings.pipeline.projector.role import Projector
from tidings.runtime import Runtime
from tidings.settings import Settings
from tidings.storage import checkpoints, kafka_cluster, outbox, partition_growth, shadow_tables
from tidings.storage.config_cache import ConfigCache
from tidings.storage.config_lease import wait_for_config_leases
from tidings.storage.pool import open_pool, transaction
from tidings.tasks import run_until_first_completes

INPUT_TOPICS = STAGE_TOPICS["sequencer"]
# The delay between adding partitions and recording the `input` barrier. Every `KafkaPublisher` starts to use
# the new partition count within this time.
PRODUCER_GRACE_SECONDS = PUBLISHER_METADATA_MAX_AGE_SECONDS + 2
# The steps are retried after two transient errors. FencedError occurs if a worker was still starting when the
# growth began, and then acquires a partition. A deadlock can occur while a sender hands over its partitions.
MAX_RETRIES = 5

log = structlog.get_logger()


async def grow_installation(settings: Settings) -> int:
    """Finish any unfinished growth, and then raise the partition count to `settings.partitions`.

    Returns the resulting count. The caller must have migrated the schema and run `recover_from_kafka`.
    """
    async with open_pool(settings, size=8, timeout=None) as pool, transaction(pool) as lock_tx:
        await partition_growth.acquire_growth_lock(lock_tx)
        while True:
            counts = await partition_growth.get_counts(pool)
            counts.reject_lower_count(settings.partitions)
            if counts.target:
                await _finish_growth(Runtime(settings, pool, counts.current), counts.target)
            elif settings.partitions and settings.partitions > counts.current:
                await check_preconditions(Runtime(settings, pool, counts.current), settings.partitions)
                await partition_growth.begin_growth(pool, counts.current, settings.partitions)
            else:
                return counts.current


async def grow_input_topics(settings: Settings) -> None:
    """Add partitions to the input topics only. The roles keep the stored count."""
    if settings.partitions is None:
        raise ConfigurationError("--input-topics-only needs TIDINGS_PARTITIONS.")
    await kafka_admin.validate_partition_count(settings, settings.partitions)
    await kafka_admin.add_partitions(settings, INPUT_TOPICS, settings.partitions)


async def _finish_growth(runtime: Runtime, target_count: int) -> None:
    settings = runtime.settings

    async def run_steps() -> None:
        config_cache = ConfigCache(runtime.pool, settings.brand)
        async with clients.open_producer(settings) as client:
            producer = BufferedProducer(client, settings)
            growth = _Growth(runtime, target_count, producer, config_cache)
            await run_until_first_completes(growth.run(), producer.run(), config_cache.run_refresh_loop())

    for _ in range(MAX_RETRIES):
        with suppress(FencedError, asyncpg.DeadlockDetectedError):
            return await run_steps()
    return await run_steps()


def _select_topic_offsets(offsets: Mapping[PartitionId, int], topic: str) -> dict[PartitionId, int]:
    return {partition_id: offset for partition_id, offset in offsets.items() if partition_id.topic == topic}


class _Growth:
    def __init__(
        self, runtime: Runtime, target_count: int, producer: BufferedProducer, config_cache: ConfigCache
    ) -> None:
        self._runtime, self._settings, self._pool = runtime, runtime.settings, runtime.pool
        self._from_count, self._to_count = runtime.partitions, target_count
        self._producer, self._config_cache = producer, config_cache
        self._barriers = BarrierLog(runtime.settings, runtime.partitions, target_count)

    async def run(self) -> None:
        runtime, barriers = self._runtime, self._barriers
        producer, config_cache = self._producer, self._config_cache

        self._log_step("fencing the roles")
        await wait_for_config_leases(self._pool)
        await outbox.wait_for_relay(self._pool)
        barriers.since = (await kafka_cluster.get_state(self._pool)).moved_at + 1
        await barriers.reload()
        fence_offsets = await barriers.ensure_barrier("fence", INPUT_TOPICS)

        self._log_step("adding partitions")
        await self._add_partitions(fence_offsets)
        input_offsets = await barriers.ensure_barrier("input", INPUT_TOPICS)

        self._log_step("draining the sequencer")
        await drain_sequencer(runtime, producer, config_cache, fence_offsets, input_offsets)
        await wait_for_fanout_exit(runtime, await read_high_watermarks(self._settings, [FANOUT_TOPIC]))
        pipeline_offsets = await barriers.ensure_barrier("pipeline", (FANOUT_TOPIC, "deliveries"))
        event_offsets = _select_topic_offsets(pipeline_offsets, FANOUT_TOPIC)

        self._log_step("draining the fan-out")
        await drain_fanout(runtime, producer, config_cache, event_offsets, self._get_routing_count())

        # The projector drains only `events`. The message feeds are built from that topic, and no other output
        # of the projector depends on record order.
        self._log_step("draining the projector")
        await drain_stage(runtime, Projector(runtime, config_cache), event_offsets)

        self._log_step("draining the sender")
        loader = BacklogLoader(config_cache, self._to_count)
        await drain_stage(runtime, loader, _select_topic_offsets(pipeline_offsets, "deliveries"))
        await apply_journal(runtime, await partition_growth.get_sender_saved_at(self._pool))

        self._log_step("moving the backlog")
        await self._switch_partition_count()

    def _log_step(self, step: str) -> None:
        log.info(step, partitions=self._from_count, target=self._to_count)

    async def _add_partitions(self, fence_offsets: Mapping[PartitionId, int]) -> None:
        await kafka_admin.ensure_topics(self._settings, self._to_count)
        grown_topics = [
            topic
            for topic in INPUT_TOPICS
            if len(_select_topic_offsets(fence_offsets, topic)) < self._to_count
        ]
        for topic in grown_topics:
            if PartitionId(topic, self._from_count) not in fence_offsets:
                # `start_offsets` applies only to events within MAX_CLOCK_SKEW_MS of an endpoint's activation.
                # `max_age_ms` is twice that interval, to allow for clock skew between PostgreSQL and Kafka.
                await partition_growth.extend_start_offsets(
                    self._pool, topic, self._from_count, self._to_count, 2 * MAX_CLOCK_SKEW_MS
                )
        if grown_topics and not self._barriers.find_barrier("input"):
            await asyncio.sleep(PRODUCER_GRACE_SECONDS)

    def _get_routing_count(self) -> int:
        """Return the count by which new records of `deliveries` must be partitioned.

        After a database restore, the log may have the `pipeline` barriers of later growths. New records
        are appended after those barriers too, so they must use the highest `to_count`.
        """
        return max(barrier.to_count for barrier in self._barriers.barriers if barrier.name == "pipeline")

    async def _switch_partition_count(self) -> None:
        # Abort any running history rebuild. A rebuild reads only the old partitions, so it would delete the
        # history of the new partitions.
        await shadow_tables.drop_shadow_tables(self._pool)
        async with transaction(self._pool) as tx:
            await move_backlog(tx, self._to_count)
            for stage, topics in STAGE_TOPICS.items():
                partition_ids = [PartitionId(topic, i) for topic in topics for i in range(self._to_count)]
                await checkpoints.initialize_checkpoints(tx, stage, dict.fromkeys(partition_ids, 0))
            await partition_growth.finish_growth(tx)
            details = {"from": self._from_count, "to": self._to_count}
            await write_audit_entries(tx, self._runtime.actor, "operator.partitions_add", details=details)
            # A restored database can be several growths behind. Begin the next growth in this transaction, so
            # that no worker starts between the two.
            if next_count := find_recorded_target(self._barriers.barriers, self._to_count):
                await partition_growth.begin_growth(tx, self._to_count, next_count)
