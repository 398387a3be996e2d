"""Routes every event that precedes the `pipeline` barrier.

This finishes before the fan-out workers resume, so later events with the same key are routed afterwards.
"""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from time import monotonic

from tidings.core.errors import UnavailableError
from tidings.core.events import Event
from tidings.core.offsets import Checkpoint, PartitionId, resolve_checkpoints
from tidings.core.routing import evaluate_filters
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.codecs import decode_events
from tidings.kafka.merged_reader import read_merged
from tidings.kafka.reader import Record, open_reader
from tidings.kafka.topology import FANOUT_STAGE, FANOUT_TOPIC
from tidings.pipeline.fanout.deferred_ranges import get_first_position, get_offset, hash_tenant
from tidings.pipeline.fanout.output import send_delivery_groups
from tidings.pipeline.fanout.router import Router
from tidings.runtime import Runtime
from tidings.storage import checkpoints, deferred_ranges
from tidings.storage.config_cache import ConfigCache
from tidings.storage.deferred_ranges import Range, RangeChange, RangeKey

COMMIT_INTERVAL_SECONDS = 5
GROUP_EXIT_TIMEOUT_SECONDS = 10 * clients.SESSION_TIMEOUT_SECONDS
GROUP_POLL_INTERVAL_SECONDS = 0.5


async def read_fanout_checkpoints(
    runtime: Runtime, partition_ids: Collection[PartitionId]
) -> dict[PartitionId, Checkpoint]:
    async with clients.open_admin_client(runtime.settings) as admin:
        committed = await kafka_admin.get_group_offsets(admin, runtime.settings, FANOUT_STAGE)
    return resolve_checkpoints(
        partition_ids, committed, await checkpoints.read_checkpoints(runtime.pool, FANOUT_STAGE)
    )


async def wait_for_fanout_exit(runtime: Runtime, partition_ids: Collection[PartitionId]) -> None:
    """Wait until the fan-out's consumer group is empty.

    Retries an offset commit for `partition_ids`, because Kafka accepts it only from an empty group.
    """
    deadline = monotonic() + GROUP_EXIT_TIMEOUT_SECONDS
    while True:
        stored = await read_fanout_checkpoints(runtime, partition_ids)
        offsets = {key: checkpoint.next_offset for key, checkpoint in stored.items()}
        try:
            return await kafka_admin.commit_group_offsets(runtime.settings, FANOUT_STAGE, offsets)
        except UnavailableError:
            if monotonic() > deadline:
                raise
            await asyncio.sleep(GROUP_POLL_INTERVAL_SECONDS)


def select_unrouted_events(
    record: Record, group_offset: int, deferred: Mapping[RangeKey, Range]
) -> Iterator[Event]:
    """Yield the events of `record` that are at or after `group_offset`, or in a range of `deferred`."""
    for position, event in enumerate(decode_events(record.value or b"[]"), get_first_position(record.offset)):
        if not isinstance(event, Event):
            continue
        deferred_range = deferred.get(RangeKey(record.partition, hash_tenant(event.kind, event.owner)))
        # A test event is never deferred.
        if record.offset >= group_offset or (
            deferred_range and deferred_range.start <= position < deferred_range.end and not event.endpoint
        ):
            yield event


async def drain_fanout(
    runtime: Runtime,
    producer: BufferedProducer,
    config_cache: ConfigCache,
    end_offsets: Mapping[PartitionId, int],
    partition_count: int,
) -> None:
    """Route the unrouted events before `end_offsets` to `partition_count` partitions of `deliveries`."""
    settings, router = runtime.settings, Router(partition_count)
    config_cache.on_change = lambda _: router.clear_cache()
    stored = await read_fanout_checkpoints(runtime, end_offsets.keys())
    async with open_reader(settings) as reader:
        await reader.validate_checkpoints(FANOUT_STAGE, stored)
        retained = await reader.get_offset_ranges(end_offsets.keys())
    offsets = {key: checkpoint.next_offset for key, checkpoint in stored.items()}
    deferred = await deferred_ranges.read_ranges(runtime.pool)
    start_offsets = dict(offsets)
    for range_key, deferred_range in deferred.items():
        if (key := PartitionId(FANOUT_TOPIC, range_key.partition)) in offsets:
            range_offset = get_offset(deferred_range.start)
            start_offsets[key] = max(min(start_offsets[key], range_offset), retained[key].start)

    async def commit_progress(next_offsets: Mapping[PartitionId, int]) -> None:
        await producer.flush()
        # Advance the deferred ranges before the group offsets. Otherwise a crash between the two writes would
        # route the events in those ranges again.
        changes = [
            RangeChange(range_key, Range(0, get_first_position(next_offsets[key])), is_routed=True)
            for range_key in deferred
            if (key := PartitionId(FANOUT_TOPIC, range_key.partition)) in next_offsets
        ]
        await deferred_ranges.apply_changes(runtime.pool, changes)
        committed = {key: max(offset, offsets[key]) for key, offset in next_offsets.items()}
        await kafka_admin.commit_group_offsets(settings, FANOUT_STAGE, committed)
        backups = {key: Checkpoint(offset) for key, offset in committed.items()}
        await checkpoints.mirror_checkpoints(runtime.pool, FANOUT_STAGE, backups)

    ranges = {key: range(offset, end_offsets[key]) for key, offset in start_offsets.items()}
    next_offsets, committed_at = dict(start_offsets), monotonic()
    async for records in read_merged(settings, ranges):
        for record in records:
            config = await config_cache.wait_for_config()
            key = PartitionId(FANOUT_TOPIC, record.partition)
            for event in select_unrouted_events(record, offsets[key], deferred):
                if not config.markers.is_erased(event):
                    plan = router.get_plan(event, config)
                    results = list(evaluate_filters(event, plan.filtered_endpoints))
                    send_delivery_groups(producer, router.route_event(event, plan, results))
                if producer.is_full():
                    await producer.flush()
            next_offsets[key] = record.offset + 1
            if monotonic() - committed_at > COMMIT_INTERVAL_SECONDS:
                await commit_progress(next_offsets)
                committed_at = monotonic()
    await commit_progress(end_offsets)
