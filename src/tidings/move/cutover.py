"""The steps that a planned move and a failover share. Each step is safe to repeat after an interruption."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import msgspec
from msgspec import Struct

from tidings.control.auditing import write_audit_entries
from tidings.control.erasure.marker_topic import read_marker_topic
from tidings.control.erasure.purge import finish_purges
from tidings.control.installation.restore import read_configuration_topic, recover_from_kafka
from tidings.control.kafka_cluster import fetch_cluster_id
from tidings.control.offsets.queries import record_reset
from tidings.core import clock
from tidings.core.errors import TidingsError
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.core.sources import Source, TopicOffsets
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.broker_clock import MAX_CLOCK_SKEW_MS, measure_clock_offsets
from tidings.kafka.buffered_producer import INTERNAL_HEADER, BufferedProducer
from tidings.kafka.topology import FANOUT_STAGE, STAGE_TOPICS
from tidings.runtime import Runtime
from tidings.storage import kafka_cluster, sources
from tidings.storage.config_cache import config_transaction
from tidings.storage.kafka_cluster import ClusterState
from tidings.storage.pool import transaction
from tidings.tasks import run_until_first_completes

type StageCheckpoints = dict[str, dict[PartitionId, Checkpoint]]


class MoveResult(Struct, rename="camel"):
    cluster_id: str
    applied: bool
    since: str | None = None  # set by a failover: every record published before this time was processed


class MoveError(TidingsError):
    """A precondition of a `move` command does not hold."""


@asynccontextmanager
async def lock_move(runtime: Runtime) -> AsyncIterator[tuple[ClusterState, str]]:
    """Hold the lock of the `move` commands. Yield the stored state and the id of the configured cluster."""
    if (cluster_id := await fetch_cluster_id(runtime.settings)) is None:
        raise MoveError("Kafka at TIDINGS_KAFKA_BROKERS reports no cluster id, which a move needs.")
    async with transaction(runtime.pool) as tx:
        if not await kafka_cluster.try_lock_move(tx):
            raise MoveError("Another `tidings move` command is running.")
        yield await kafka_cluster.get_state(runtime.pool), cluster_id


async def fence_roles(runtime: Runtime) -> None:
    """Set the fence, a database flag that pauses every role, and wait until cached configurations expire."""
    async with config_transaction(runtime.pool) as tx:
        await kafka_cluster.set_fence(tx)


async def list_stage_partitions(runtime: Runtime) -> dict[str, list[PartitionId]]:
    """Return each stage's input partitions that exist in the configured cluster."""
    async with clients.open_admin_client(runtime.settings) as admin:
        partitions = await kafka_admin.describe_partitions(admin, runtime.settings)
    return {
        stage: [
            PartitionId(topic, index) for topic in topics for index in range(len(partitions.get(topic, ())))
        ]
        for stage, topics in STAGE_TOPICS.items()
    }


async def get_initial_offsets(runtime: Runtime, source: Source) -> TopicOffsets:
    """Return offset 0 for each stored partition of `source`. Used if the new cluster lacks its topic."""
    return TopicOffsets(dict.fromkeys(await sources.get_offsets(runtime.pool, source), 0))


async def prepare_cluster(runtime: Runtime, last_timestamp: int) -> None:
    """Create the new cluster's topics, and publish the erasure markers and configuration changes to it.

    `last_timestamp` is the latest timestamp in the old cluster. This function waits until the new brokers'
    clocks have passed it, so that every new record gets a later timestamp.
    """
    await kafka_admin.ensure_topics(runtime.settings, runtime.partitions)
    await kafka_admin.require_topics(runtime.settings, "operator")
    clock_offsets = await measure_clock_offsets(runtime.settings, runtime.partitions)
    if (skew_ms := last_timestamp - clock.get_time_ms() - clock_offsets.min_ms) > MAX_CLOCK_SKEW_MS:
        raise MoveError(
            f"A broker's clock is {skew_ms // clock.SECOND_MS} s behind the old cluster's last record."
            " Correct the clock, and run this command again."
        )
    await _publish_missing_records(runtime)
    await recover_from_kafka(runtime)
    await finish_purges(runtime)
    await clock_offsets.wait_until_after(last_timestamp)


async def _publish_missing_records(runtime: Runtime) -> None:
    """Publish the erasure markers and configuration changes that the new cluster lacks.

    A record is skipped unless it is newer than the published record with the same key. So a second run
    publishes nothing.
    """
    pool, settings = runtime.pool, runtime.settings
    published_markers = {marker.id: marker for marker in (await read_marker_topic(settings)).markers}
    published_changes = (await read_configuration_topic(settings, since=0)).changes
    change_times = {change.row_id: change.changed_at for change in published_changes}
    records = [
        ("markers", marker.id, msgspec.json.encode(marker))
        for marker in await kafka_cluster.list_markers(pool)
        if marker.id not in published_markers
        or (marker.withdrawn_at and not published_markers[marker.id].withdrawn_at)
    ] + [
        ("configuration", str(change.row_id), msgspec.json.encode(change))
        for change in await kafka_cluster.list_config_changes(pool)
        if change.changed_at > change_times.get(change.row_id, -1)
    ]
    async with clients.open_producer(settings) as client:
        producer = BufferedProducer(client, settings)

        async def send_records() -> None:
            for topic, key, value in records:
                producer.send(topic, 0, value, key.encode(), [(INTERNAL_HEADER, b"")])
                if producer.is_full():
                    await producer.flush()
            await producer.flush()

        await run_until_first_completes(send_records(), producer.run())


async def switch_cluster(
    runtime: Runtime,
    cluster_id: str,
    moved_at: int,
    checkpoints: StageCheckpoints,
    source_offsets: Mapping[Source, TopicOffsets],
    *,
    is_failover: bool = False,
) -> None:
    """Make `cluster_id` the installation's cluster and clear the fence, in one transaction."""
    # Overwrite the fan-out's group offsets, which take precedence over its checkpoints. A mirror may have
    # copied the old cluster's group offsets.
    await kafka_admin.commit_group_offsets(
        runtime.settings,
        FANOUT_STAGE,
        {
            partition_id: checkpoint.next_offset
            for partition_id, checkpoint in checkpoints[FANOUT_STAGE].items()
        },
    )
    async with config_transaction(runtime.pool) as tx:
        details = {"from": (await kafka_cluster.get_state(tx)).cluster_id, "to": cluster_id}
        await kafka_cluster.switch_cluster(tx, cluster_id, moved_at, checkpoints)
        for source, offsets in source_offsets.items():
            await sources.set_offsets(tx, source, offsets)
        if is_failover:  # the housekeeper then marks a delivery as dead if the mirror lacks its record
            await record_reset(tx)
        operation = "operator.move_failover" if is_failover else "operator.move"
        await write_audit_entries(tx, runtime.actor, operation, details=details)
