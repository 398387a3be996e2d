"""A failover: continues on a mirror, or on an empty cluster, without access to the old cluster."""

from collections.abc import Mapping

from aiokafka import AIOKafkaConsumer, TopicPartition
from msgspec.structs import replace

from tidings.core import clock
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.core.sources import Source, TopicOffsets
from tidings.kafka import clients, source_topics
from tidings.kafka.topology import FANOUT_STAGE, STAGE_TOPICS
from tidings.move import cutover
from tidings.move.cutover import MoveError, MoveResult, StageCheckpoints
from tidings.move.translation import compute_resume_time, translate_checkpoint
from tidings.runtime import Runtime
from tidings.storage import checkpoints, sources


async def fail_over(runtime: Runtime, *, apply: bool) -> MoveResult:
    """Translate every checkpoint to the configured cluster. If `apply` is false, change nothing."""
    async with cutover.lock_move(runtime) as (state, cluster_id):
        if state.cluster_id is None:
            raise MoveError("The database has no Kafka cluster id. Run `tidings migrate`.")
        if cluster_id == state.cluster_id:
            return MoveResult(cluster_id, applied=False)
        if apply:
            await cutover.fence_roles(runtime)
        stored = await _read_checkpoints(runtime)
        # Use the minimum over all stages, because the mirror may lack unread records of any stage's topic.
        since = min(_get_resume_time(value) for stage in stored.values() for value in stage.values())
        result = MoveResult(cluster_id, apply, clock.format_rfc3339(since))
        if not apply:
            return result
        moved_at = max(clock.get_time_ms(), state.drained_at or 0)
        await cutover.prepare_cluster(runtime, moved_at)
        translated = await _translate_stages(runtime, stored)
        source_offsets = {
            source: await _translate_source(runtime, source)
            for source in await sources.list_sources(runtime.pool)
        }
        await cutover.switch_cluster(
            runtime, cluster_id, moved_at, translated, source_offsets, is_failover=True
        )
    return result


async def _read_checkpoints(runtime: Runtime) -> StageCheckpoints:
    stored = {stage: await checkpoints.read_checkpoints(runtime.pool, stage) for stage in STAGE_TOPICS}
    # The fan-out's `last_record_timestamp` is the time of its checkpoint backup, not a record's timestamp.
    for checkpoint in stored[FANOUT_STAGE].values():
        checkpoint.last_record_timestamp = None
    return stored


def _get_resume_time(checkpoint: Checkpoint) -> int:
    return compute_resume_time(checkpoint.watermark, checkpoint.last_record_timestamp)


async def _translate_stages(runtime: Runtime, stored: StageCheckpoints) -> StageCheckpoints:
    translated: StageCheckpoints = {}
    async with clients.open_consumer(runtime.settings) as consumer:
        for stage, partition_ids in (await cutover.list_stage_partitions(runtime)).items():
            keys = clients.map_topic_partitions(runtime.settings, partition_ids)
            results = await _translate_partitions(
                consumer, {tp: stored[stage].get(key, Checkpoint()) for tp, key in keys.items()}
            )
            translated[stage] = {keys[tp]: checkpoint for tp, checkpoint in results.items()}
    return translated


async def _translate_source(runtime: Runtime, source: Source) -> TopicOffsets:
    stored = await checkpoints.read_checkpoints(runtime.pool, source.id, "source_checkpoints")
    if source.start == "latest":  # a partition that was never read starts at the source's creation time
        stored = {
            key: replace(value, watermark=value.watermark or value.saved_at) for key, value in stored.items()
        }
    async with source_topics.open_source_consumer(runtime.settings) as consumer:
        try:
            metadata = await source_topics.describe_topic(consumer, source.topic)
        except source_topics.TopicNotFoundError:
            return await cutover.get_initial_offsets(runtime, source)
        partition_ids = [PartitionId(source.topic, index) for index in range(metadata.partition_count)]
        results = await _translate_partitions(
            consumer, {TopicPartition(*key): stored.get(key, Checkpoint()) for key in partition_ids}
        )
    offsets = {tp.partition: checkpoint.next_offset for tp, checkpoint in results.items()}
    return TopicOffsets(offsets, metadata.cluster_id, metadata.topic_id)


async def _translate_partitions(
    consumer: AIOKafkaConsumer, stored: Mapping[TopicPartition, Checkpoint]
) -> dict[TopicPartition, Checkpoint]:
    # Read the end offsets first, so that a record that arrives during the searches is not skipped.
    end_offsets = await consumer.end_offsets(list(stored))
    times = {tp: _get_resume_time(checkpoint) for tp, checkpoint in stored.items()}
    at_time = await consumer.offsets_for_times(times)
    after_time = await consumer.offsets_for_times({tp: time + 1 for tp, time in times.items()})
    translated = {}
    for tp, checkpoint in stored.items():
        end = end_offsets[tp]
        first_offset, next_offset = (
            min(matches[tp].offset, end) if matches[tp] else end for matches in (at_time, after_time)
        )
        translated[tp] = translate_checkpoint(checkpoint, times[tp], (first_offset, next_offset), end)
    return translated
