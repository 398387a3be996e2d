"""`tidings position reset`: moves a stage's out-of-range checkpoints to the log start offset."""

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Literal

from msgspec import Struct

from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.kafka_cluster import require_cluster
from tidings.control.offsets import queries
from tidings.core import clock
from tidings.core.errors import UnavailableError
from tidings.core.offsets import Checkpoint, PartitionId, resolve_checkpoints
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients, topology
from tidings.kafka.reader import OffsetRange, open_reader
from tidings.kafka.topology import STAGE_TOPICS
from tidings.kinds.audit.record import Resource
from tidings.runtime import Runtime
from tidings.storage import checkpoints
from tidings.storage.pool import transaction

# A stopped fan-out process remains a member of the consumer group until its session expires, and Kafka
# rejects the offset commit until then.
GROUP_COMMIT_TIMEOUT_SECONDS = 4 * clients.SESSION_TIMEOUT_SECONDS

CONSEQUENCES = {
    "sequencer": "Missed records produced no events. Have the producers publish them again.",
    "fanout": "Missed events were sent to no endpoint. Have receivers poll, or publish new records.",
    "sender": "Missed deliveries were not sent. Any that are in history will end as `dead`: replay them.",
    "projector": "History lacks the missed records. A delivery whose final state was missed shows as `dead`.",
}


class OffsetGap(Struct, rename="camel"):
    topic: str
    partition: int
    cause: Literal["expired", "recreated"]
    position: int
    resumes_at: int
    missed: int | None  # the number of missed Kafka records; None if the topic was recreated
    since: str | None  # `since` and `until` bound the log append times of the missed records
    until: str


class ResetResult(Struct):
    stage: str
    gaps: list[OffsetGap]
    applied: bool


def find_gaps(
    stage_checkpoints: Mapping[PartitionId, Checkpoint],
    offset_ranges: Mapping[PartitionId, OffsetRange],
    now: int,
) -> list[OffsetGap]:
    out_of_range = sorted(
        partition_id
        for partition_id, checkpoint in stage_checkpoints.items()
        if offset_ranges[partition_id].is_out_of_range(checkpoint)
    )
    recreated_topics = {
        partition_id.topic
        for partition_id in out_of_range
        if stage_checkpoints[partition_id].next_offset >= offset_ranges[partition_id].start
    }
    gaps = []
    for partition_id in out_of_range:
        checkpoint, offset_range = stage_checkpoints[partition_id], offset_ranges[partition_id]
        is_recreated = partition_id.topic in recreated_topics
        since = checkpoint.watermark or checkpoint.last_record_timestamp
        gaps.append(
            OffsetGap(
                *partition_id,
                cause="recreated" if is_recreated else "expired",
                position=checkpoint.next_offset,
                resumes_at=offset_range.start,
                missed=None if is_recreated else offset_range.start - checkpoint.next_offset,
                since=clock.format_rfc3339(since) if since else None,
                until=clock.format_rfc3339(offset_range.first_timestamp or now),
            )
        )
    return gaps


async def reset_offsets(runtime: Runtime, stage: str, *, apply: bool) -> ResetResult:
    """Return the gaps of `stage` and, if `apply` is true, reset the checkpoints that are out of range.

    Checkpoints that are in range are not changed, so no available record is skipped.
    """
    settings = runtime.settings
    uses_group_offsets = stage == topology.FANOUT_STAGE
    await require_cluster(runtime.pool, settings)
    await kafka_admin.require_topics(settings)
    async with clients.open_admin_client(settings) as admin, open_reader(settings) as reader:
        topic_partitions = await kafka_admin.describe_partitions(admin, settings)
        partition_ids = [
            PartitionId(topic, partition)
            for topic in STAGE_TOPICS[stage]
            for partition in range(len(topic_partitions[topic]))
        ]
        stored_checkpoints = await checkpoints.read_checkpoints(runtime.pool, stage)
        committed_offsets = (
            await kafka_admin.get_group_offsets(admin, settings, stage) if uses_group_offsets else {}
        )
        stage_checkpoints = resolve_checkpoints(partition_ids, committed_offsets, stored_checkpoints)
        gaps = find_gaps(
            stage_checkpoints, await reader.get_offset_ranges(partition_ids), clock.get_time_ms()
        )
    if not (apply and gaps):
        return ResetResult(stage, gaps, applied=False)
    gaps_by_partition = {PartitionId(gap.topic, gap.partition): gap for gap in gaps}
    if group_offsets := {
        partition_id: gap.resumes_at
        for partition_id, gap in gaps_by_partition.items()
        if partition_id in committed_offsets
    }:
        await _commit_group_offsets(runtime, group_offsets)
    async with transaction(runtime.pool) as tx:
        for partition_id, gap in gaps_by_partition.items():
            # If the topic was recreated, `forwarded_offsets` must be cleared. Its offsets refer to the
            # deleted topic, and would mark new records as duplicates.
            is_recreated = gap.cause == "recreated"
            old_offset = stored_checkpoints.get(partition_id, Checkpoint()).next_offset
            await queries.reset_checkpoint(
                tx,
                stage,
                partition_id,
                expected_offset=old_offset,
                new_offset=gap.resumes_at,
                is_topic_recreated=is_recreated,
            )
        if "deliveries" in STAGE_TOPICS[stage]:
            await queries.record_reset(tx)
        target = AuditTarget(resource=Resource("stage", stage))
        await write_audit_entries(tx, runtime.actor, "operator.position_reset", target, {"gaps": gaps})
    return ResetResult(stage, gaps, applied=True)


async def _commit_group_offsets(runtime: Runtime, offsets: Mapping[PartitionId, int]) -> None:
    deadline = monotonic() + GROUP_COMMIT_TIMEOUT_SECONDS
    while True:
        try:
            return await kafka_admin.commit_group_offsets(runtime.settings, topology.FANOUT_STAGE, offsets)
        except UnavailableError:
            if monotonic() > deadline:
                raise
            await asyncio.sleep(1)
