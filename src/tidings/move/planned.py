"""A planned move: `begin` drains the old cluster, and `finish` starts every stage in the new one.

Each command connects to only one cluster. `begin` stores the state that `finish` needs in PostgreSQL.
"""

from contextlib import aclosing

from msgspec import Struct

from tidings.control.auditing import write_audit_entries
from tidings.control.installation.restore import read_configuration_topic, recover_from_kafka
from tidings.control.kafka_cluster import check_cluster_id
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.core.sources import Source, SourceStart, TopicOffsets
from tidings.growth.preconditions import check_preconditions
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients, source_topics
from tidings.kafka.broker_clock import measure_clock_offsets
from tidings.kafka.reader import Reader, open_reader
from tidings.kinds.registry import KINDS
from tidings.move import cutover
from tidings.move.cutover import MoveError, MoveResult
from tidings.move.drain import drain_pipeline
from tidings.runtime import Runtime
from tidings.storage import kafka_cluster, partition_growth, sources
from tidings.storage.config_cache import config_transaction


class BeginResult(Struct, rename="camel"):
    cluster_id: str


async def begin_move(runtime: Runtime) -> BeginResult:
    """Fence the roles, process every record of the old cluster, and store what `finish_move` needs."""
    pool, settings = runtime.pool, runtime.settings
    async with cutover.lock_move(runtime) as (state, cluster_id):
        check_cluster_id(state, cluster_id)
        await kafka_cluster.initialize_cluster_id(pool, cluster_id)
        await kafka_admin.require_topics(settings, "operator")
        await check_preconditions(runtime, runtime.partitions)
        await _require_no_unread_source_records(runtime, state.is_moving)
        await recover_from_kafka(runtime)
        if (counts := await partition_growth.get_counts(pool)).target:
            raise MoveError(counts.describe_growth())
        await cutover.fence_roles(runtime)
        clock_offsets = await measure_clock_offsets(settings, runtime.partitions)
        await drain_pipeline(runtime)
        await _require_no_unread_source_records(runtime, is_fenced=True)
        changes = (await read_configuration_topic(settings, since=0)).changes
        async with config_transaction(pool) as tx:
            await kafka_cluster.save_drain(tx, clock_offsets.get_max_event_timestamp(), changes)
    return BeginResult(cluster_id)


async def _require_no_unread_source_records(runtime: Runtime, is_fenced: bool) -> None:
    for source in await sources.list_sources(runtime.pool):
        try:
            end = await source_topics.read_start_offsets(runtime.settings, source.topic, "latest")
        except source_topics.TopicNotFoundError:
            continue
        start = await source_topics.read_start_offsets(runtime.settings, source.topic, "earliest")
        offsets = await sources.get_offsets(runtime.pool, source)
        if any(max(offsets.get(key, 0), start.offsets.get(key, 0)) < end.offsets[key] for key in end.offsets):
            raise MoveError(
                f"The source {source.name} has unread records. Stop the producers of {source.topic},"
                f"{' run `tidings move cancel`,' if is_fenced else ''} let the sequencer read them,"
                " and run this command again."
            )


async def cancel_move(runtime: Runtime) -> bool:
    """Clear the fence, so that the roles continue on the old cluster. Return False if no move has begun."""
    async with cutover.lock_move(runtime) as (state, cluster_id):
        check_cluster_id(state, cluster_id)
        if state.is_moving:
            async with config_transaction(runtime.pool) as tx:
                await kafka_cluster.clear_fence(tx)
                await write_audit_entries(tx, runtime.actor, "operator.move_cancel")
        return state.is_moving


async def finish_move(runtime: Runtime, source_start: SourceStart | None) -> MoveResult:
    """Switch to the configured cluster. Each source restarts at `source_start` of its new topic."""
    settings = runtime.settings
    async with cutover.lock_move(runtime) as (state, cluster_id):
        if cluster_id == state.cluster_id:
            if state.is_moving:
                raise MoveError("TIDINGS_KAFKA_BROKERS still names the old cluster. Set it to the new one.")
            return MoveResult(cluster_id, applied=False)
        if state.drained_at is None:
            raise MoveError(
                "The old cluster is not drained. Run `tidings move begin` with its settings first."
            )
        source_offsets = {
            source: await _read_source_start(runtime, source, source_start)
            for source in await sources.list_sources(runtime.pool)
        }
        await _reject_copied_records(runtime, state.drained_at)
        await cutover.prepare_cluster(runtime, state.drained_at)
        async with open_reader(settings) as reader:
            checkpoints = {
                stage: {
                    partition_id: Checkpoint(
                        offsets.start, watermark=state.drained_at, saved_at=state.drained_at
                    )
                    for partition_id, offsets in (await reader.get_offset_ranges(partition_ids)).items()
                }
                for stage, partition_ids in (await cutover.list_stage_partitions(runtime)).items()
            }
        await cutover.switch_cluster(runtime, cluster_id, state.drained_at, checkpoints, source_offsets)
    return MoveResult(cluster_id, applied=True)


async def _read_source_start(runtime: Runtime, source: Source, start: SourceStart | None) -> TopicOffsets:
    if start is None:
        raise MoveError(
            f"The source {source.name} needs --sources: `latest` if its topic was mirrored, else `earliest`."
        )
    try:
        return await source_topics.read_start_offsets(runtime.settings, source.topic, start)
    except source_topics.TopicNotFoundError:
        return await cutover.get_initial_offsets(runtime, source)


async def _reject_copied_records(runtime: Runtime, drained_at: int) -> None:
    """Raise MoveError if the new cluster has a record that may be a copy of a processed record.

    An input topic may have records later than `drained_at`, from a producer that switched clusters early.
    Every other topic that a stage reads must be empty.
    """
    stage_partitions = await cutover.list_stage_partitions(runtime)
    partition_ids = sorted({key for keys in stage_partitions.values() for key in keys})
    if not partition_ids:
        return
    async with open_reader(runtime.settings) as reader:
        for partition_id in partition_ids:
            timestamp = await _find_first_timestamp(reader, partition_id)
            if timestamp is not None and (partition_id.topic not in KINDS or timestamp <= drained_at):
                name = clients.get_topic_name(runtime.settings, partition_id.topic)
                raise MoveError(
                    f"The topic {name} in the new cluster already has records, from a mirror, an earlier"
                    " installation or a producer that switched before `tidings move begin`. Save any"
                    " records that exist only there, to publish them again after the move. Then delete the"
                    " installation's topics there, and run this command again."
                )


async def _find_first_timestamp(reader: Reader, partition_id: PartitionId) -> int | None:
    """Return the timestamp of the partition's first record, skipping clock probes (null-valued records)."""
    async with aclosing(reader.read_since({partition_id: 0})) as batches:
        async for records in batches:
            for record in records:
                if record.value is not None:
                    return record.timestamp
    return None
