"""Routes the events that the fan-out's main consumer has skipped.

A deferred range covers one tenant's skipped events in one partition. A second consumer reads each range from
the `events` topic again, and routes the tenant's events in order.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable
from time import monotonic

import structlog
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from tidings.core.events import Event
from tidings.core.offsets import PartitionId
from tidings.core.routing import FilterResult, evaluate_filters
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.codecs import decode_events
from tidings.kafka.reader import Record
from tidings.kafka.topology import FANOUT_TOPIC
from tidings.pipeline.fanout.deferred_ranges import (
    DeferredRanges,
    get_first_position,
    get_offset,
    hash_tenant,
)
from tidings.pipeline.fanout.router import RoutePlan, Router
from tidings.settings import Settings
from tidings.storage.config_cache import ConfigCache
from tidings.storage.deferred_ranges import Range, RangeKey

RANGE_QUANTUM_SECONDS = 0.25  # ranges are served round robin, for about this long each
# After each time slice, the task sleeps for SLEEP_FRACTION of the time that it worked. `sleep(0)` would yield
# only one event loop iteration, and the main consumer needs tens of iterations for each record.
TIME_SLICE_SECONDS = 0.005
SLEEP_FRACTION = 0.25
ASSIGNMENT_POLL_SECONDS = 0.25

log = structlog.get_logger()


class DeferredRouter:
    def __init__(
        self,
        settings: Settings,
        deferred: DeferredRanges,
        router: Router,
        config_cache: ConfigCache,
        producer: BufferedProducer,
        send_deliveries: Callable[[Event, RoutePlan, Iterable[FilterResult]], None],
        get_partitions: Callable[[], Collection[int]],
    ) -> None:
        """`get_partitions` returns the assigned partitions whose ranges are loaded."""
        self._settings, self._deferred, self._router = settings, deferred, router
        self._config_cache, self._producer = config_cache, producer
        self._send_deliveries, self._get_partitions = send_deliveries, get_partitions
        self._slice_started_at = 0.0

    async def run(self) -> None:
        await self._deferred.has_changed.wait()  # most processes never need the second consumer
        async with clients.open_consumer(self._settings) as consumer:
            while True:
                self._deferred.has_changed.clear()
                if not self._deferred.ranges:
                    consumer.unsubscribe()
                    await self._deferred.has_changed.wait()
                partitions = self._get_partitions()
                if not (keys := [key for key in self._deferred.ranges if key.partition in partitions]):
                    await asyncio.sleep(ASSIGNMENT_POLL_SECONDS)
                for key in keys:
                    if (span := self._deferred.ranges.get(key)) and key.partition in self._get_partitions():
                        records = await self._fetch_records(consumer, key, span)
                        await self._route_records(records, key, span.start)
                        await self._deferred.save(self._producer.flush)

    async def _fetch_records(self, consumer: AIOKafkaConsumer, key: RangeKey, span: Range) -> list[Record]:
        tp = clients.get_topic_partition(self._settings, PartitionId(FANOUT_TOPIC, key.partition))
        consumer.assign([tp])
        consumer.seek(tp, get_offset(span.start))
        try:
            records: list[Record] = (await consumer.getmany(timeout_ms=1000)).get(tp, [])
        except OffsetOutOfRangeError:
            records = []
        consumer.pause(tp)  # prevents prefetching, because the next `seek` would discard those records
        if not records:
            await self._drop_missing_events(consumer, tp, key, span)
        return records

    async def _drop_missing_events(
        self, consumer: AIOKafkaConsumer, tp: TopicPartition, key: RangeKey, span: Range
    ) -> None:
        """Skip the part of `span` that has expired, or all of it if the topic was recreated.

        The fan-out stops if its consumer group offset has expired. An expired range is only logged, because
        one tenant's slow filters can cause the expiry and must not stop the other tenants.
        """
        log_start = get_first_position((await consumer.beginning_offsets([tp]))[tp])
        log_end = get_first_position((await consumer.end_offsets([tp]))[tp])
        if (resume_position := span.end if span.start >= log_end else log_start) > span.start:
            log.error("deferred events are no longer in Kafka", partition=key.partition)
            self._deferred.mark_routed(key, Range(span.start, resume_position))

    async def _route_records(self, records: list[Record], key: RangeKey, start: int) -> None:
        """Route the tenant's events from position `start`, until the range ends or its quantum expires."""
        self._slice_started_at = monotonic()
        turn_deadline = self._slice_started_at + RANGE_QUANTUM_SECONDS
        for record in records:
            events = decode_events(record.value or b"[]")
            for position, event in enumerate(events, get_first_position(record.offset)):
                if (
                    position < start
                    or not isinstance(event, Event)
                    or event.endpoint
                    or hash_tenant(event.kind, event.owner) != key.tenant_hash
                ):
                    continue
                if not await self._route_event(event, key, Range(start, position + 1)):
                    return
                start = position + 1
                if monotonic() > turn_deadline or key not in self._deferred.ranges:
                    return
            await self._yield_time_slice()
        # `records` has no further event of the tenant after `start`, so the range advances past `records`.
        if records:
            self._deferred.mark_routed(key, Range(start, get_first_position(records[-1].offset + 1)))

    async def _route_event(self, event: Event, key: RangeKey, span: Range) -> bool:
        """Route `event`, which is the tenant's only event in `span`.

        Returns False without routing `event` if `span` is no longer a prefix of the range of `key`, or if the
        partition is no longer assigned.
        """
        if self._producer.is_full():
            await self._producer.flush()
        config = await self._config_cache.wait_for_config()
        plan, results = self._router.get_plan(event, config), []
        for result in evaluate_filters(event, plan.filtered_endpoints):
            results.append(result)
            if monotonic() - self._slice_started_at > TIME_SLICE_SECONDS:
                await self._yield_time_slice()
        current = self._deferred.ranges.get(key)
        if not current or current.start != span.start or current.end < span.end:
            return False
        if key.partition not in self._get_partitions():
            return False
        if not config.markers.is_erased(event):
            self._send_deliveries(event, plan, results)
        self._deferred.mark_routed(key, span)
        return True

    async def _yield_time_slice(self) -> None:
        if (elapsed := monotonic() - self._slice_started_at) > TIME_SLICE_SECONDS:
            await asyncio.sleep(min(elapsed, RANGE_QUANTUM_SECONDS) * SLEEP_FRACTION)
            self._slice_started_at = monotonic()
