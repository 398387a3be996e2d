"""The fan-out's Faust agent.

Faust only consumes. Deliveries go through a BufferedProducer, and an input record is acknowledged after the
broker has acknowledged its deliveries. If a tenant's filters exceed their CPU budget, the agent skips that
tenant's events and stores their range before acknowledging them. A DeferredRouter then routes them.
"""

import asyncio
import socket
from collections.abc import Collection, Iterable
from time import monotonic
from typing import Any

import faust
from faust import auth, streams
from faust.contrib.asgi import faust_app_running

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.core.events import Event
from tidings.core.routing import FilterResult, evaluate_filters
from tidings.kafka import clients, topology
from tidings.kafka.authentication import build_faust_credentials
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.codecs import decode_events
from tidings.kafka.linger import AdaptiveLinger
from tidings.pipeline.fanout import offsets as fanout_offsets
from tidings.pipeline.fanout.deferred_ranges import DeferredRanges, get_first_position, hash_tenant
from tidings.pipeline.fanout.deferred_router import DeferredRouter
from tidings.pipeline.fanout.filter_budget import FilterBudget
from tidings.pipeline.fanout.output import send_delivery_groups
from tidings.pipeline.fanout.router import RoutePlan, Router
from tidings.pipeline.fanout.spans import trace_routing
from tidings.runtime import Runtime
from tidings.settings import Settings
from tidings.storage.config_cache import ConfigCache
from tidings.storage.deferred_ranges import Range, RangeKey
from tidings.tasks import run_until_first_completes
from tidings.telemetry import heartbeat

JOIN_TIMEOUT_SECONDS = 60


def _create_app(settings: Settings) -> Any:
    return faust.App(
        clients.get_group_name(settings, topology.FANOUT_STAGE),
        broker=[f"kafka://{broker}" for broker in settings.kafka_brokers],
        broker_credentials=build_faust_credentials(settings, auth),
        env={},  # otherwise environment variables such as BROKER_URL override these arguments
        datadir=heartbeat.get_directory() / "faust",  # Faust needs it writable, but stores no data
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,  # selects the plain round-robin assignor
        # Static membership: a restarted process has the same id, so the group does not wait for the old
        # session to expire. The listen address is unique on a host.
        consumer_group_instance_id=f"{socket.gethostname()}-{settings.listen}".translate(
            str.maketrans(":[]", "-__")
        ),
        consumer_auto_offset_reset="none",  # "earliest" would silently skip expired events
        consumer_metadata_max_age_ms=15_000,
        broker_session_timeout=clients.SESSION_TIMEOUT_SECONDS,
        broker_heartbeat_interval=1,
        broker_request_timeout=10,
        broker_rebalance_timeout=10,
        broker_commit_interval=0.5,
        # These limits count Kafka records, and one aggregated record holds up to hundreds of events.
        broker_max_poll_records=64,
        stream_buffer_maxsize=64,
    )


class Fanout:
    def __init__(self, runtime: Runtime, producer: BufferedProducer, config_cache: ConfigCache) -> None:
        self._runtime, self._producer, self._config_cache = runtime, producer, config_cache
        self._router = Router(runtime.partitions)
        config_cache.on_change = lambda _: self._router.clear_cache()
        self._filter_budget = FilterBudget()
        self._deferred = DeferredRanges(runtime.pool)
        # For each partition, Faust's `rebalancing_count` when its deferred ranges were last loaded.
        self._loaded_generations: dict[int, int] = {}
        self._unacknowledged_records: list[Any] = []  # input records, which are acknowledged after a flush
        self._has_unacknowledged = asyncio.Event()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._app = _create_app(runtime.settings)
        topic = self._app.topic(clients.get_topic_name(runtime.settings, topology.FANOUT_TOPIC))

        async def run_agent(stream: Any) -> None:
            await self._consume_stream(stream)

        self._app.agent(topic, name="fanout")(run_agent)

    async def _consume_stream(self, stream: Any) -> None:
        try:
            async for record in stream.noack().events():
                message = record.message
                if self._loaded_generations.get(message.partition) != self._app.rebalancing_count:
                    await self._load_deferred_ranges([message.partition])
                await self._route_events(record.value or b"[]", message.partition, message.offset)
                self._unacknowledged_records.append(record)
                self._has_unacknowledged.set()
        except Exception as error:
            # The error must not propagate to Faust, which would restart the agent and skip this record.
            self._failure.set_exception(error)
            await asyncio.Future()

    async def _route_events(self, value: bytes, partition: int, offset: int) -> None:
        producer, deferred = self._producer, self._deferred
        config = await self._config_cache.wait_for_config()
        for position, event in enumerate(decode_events(value), get_first_position(offset)):
            if isinstance(event, Event) and not config.markers.is_erased(event):
                plan = self._router.get_plan(event, config)
                if (plan.filtered_endpoints or deferred.ranges) and not event.endpoint:
                    self._route_or_defer(event, plan, partition, position)
                else:
                    self._send_deliveries(event, plan, ())
                if producer.is_full():
                    await producer.flush()
                    config = await self._config_cache.wait_for_config()

    def _route_or_defer(self, event: Event, plan: RoutePlan, partition: int, position: int) -> None:
        """Route `event`. Defer it instead if its tenant is over budget or has earlier deferred events."""
        key = RangeKey(partition, hash_tenant(event.kind, event.owner))
        results: Iterable[FilterResult] | None = ()
        if key in self._deferred.ranges:
            results = None
        elif plan.filtered_endpoints:
            lazy_results = evaluate_filters(event, plan.filtered_endpoints)
            results = self._filter_budget.collect_results(key.tenant_hash, lazy_results)
        if results is None:
            self._deferred.mark_skipped(key, position)
        else:
            self._send_deliveries(event, plan, results)

    def _send_deliveries(self, event: Event, plan: RoutePlan, filter_results: Iterable[FilterResult]) -> None:
        routes = self._router.route_event(event, plan, filter_results)
        send_delivery_groups(self._producer, trace_routing(event, routes) if event.traceparent else routes)

    async def _load_deferred_ranges(self, partitions: Collection[int]) -> dict[RangeKey, Range]:
        """Reload the deferred ranges, and mark `partitions` as loaded. Return all stored ranges."""
        generation = self._app.rebalancing_count
        stored_ranges = await self._deferred.load()
        self._loaded_generations |= dict.fromkeys(partitions, generation)
        return stored_ranges

    def _get_loaded_partitions(self) -> Collection[int]:
        generation, partitions = self._app.rebalancing_count, self._get_assigned_partitions()
        return [
            partition for partition in partitions if self._loaded_generations.get(partition) == generation
        ]

    async def _acknowledge_records(self) -> None:
        """Acknowledge input records in order, after flushing their deliveries and storing deferred ranges.

        This task runs outside Faust, because Faust's shutdown waits for the acknowledgements.
        """
        while True:
            await self._has_unacknowledged.wait()
            self._has_unacknowledged.clear()
            records, self._unacknowledged_records = self._unacknowledged_records, []
            await self._deferred.save(self._producer.flush)
            for record in records:
                record.ack()

    async def _run_watchdog(self) -> None:
        """Raise UnavailableError if Faust crashes, or has no stable assignment for JOIN_TIMEOUT_SECONDS.

        An embedded Faust app raises no exception in either case.
        """
        app, last_stable_at = self._app, monotonic()
        while not app.crashed:
            if self._has_stable_assignment():
                last_stable_at = monotonic()
                heartbeat.set_not_ready_reason(None)
            elif monotonic() - last_stable_at > JOIN_TIMEOUT_SECONDS:
                raise UnavailableError(
                    f"The fan-out could not join its consumer group in {JOIN_TIMEOUT_SECONDS} s."
                )
            await asyncio.sleep(0.25)
        raise UnavailableError(f"Faust stopped: {app.crash_reason!r}")

    def _has_stable_assignment(self) -> bool:
        return bool(self._app.rebalancing_count) and not self._app.rebalancing

    def _get_assigned_partitions(self) -> Collection[int]:
        return (
            [tp.partition for tp in self._app.consumer.assignment()] if self._has_stable_assignment() else []
        )

    async def _run_faust(self) -> None:
        async with faust_app_running(self._app):
            await self._runtime.stop.wait()

    async def run(self) -> None:
        runtime = self._runtime
        # Load the configuration before joining the group, so that the other members keep working meanwhile.
        await run_until_first_completes(self._config_cache.wait_for_config(), runtime.stop.wait())
        if runtime.stop.is_set():
            return
        # `faust_task` is shielded from cancellation. After a failure, Faust's shutdown would wait for
        # acknowledgements that `_acknowledge_records` no longer sends.
        faust_task = asyncio.create_task(self._run_faust())
        deferred_router = DeferredRouter(
            runtime.settings,
            self._deferred,
            self._router,
            self._config_cache,
            self._producer,
            self._send_deliveries,
            self._get_loaded_partitions,
        )
        await run_until_first_completes(
            asyncio.shield(faust_task),
            self._failure,
            self._acknowledge_records(),
            deferred_router.run(),
            self._run_watchdog(),
            self._producer.run(),
            fanout_offsets.run_backup_loop(
                runtime.pool, runtime.settings, self._get_assigned_partitions, self._load_deferred_ranges
            ),
        )


async def run(runtime: Runtime) -> None:
    # Even with `noack`, the pure-Python stream iterator acknowledges records that it skips in a rebalance.
    if streams._CStreamIterator is None:
        raise ConfigurationError(
            "The fan-out needs Faust's compiled extensions: unset NO_CYTHON, or reinstall Faust."
        )
    settings = runtime.settings
    await fanout_offsets.restore_group_offsets(runtime.pool, settings)
    config_cache = ConfigCache(
        runtime.pool, settings.brand, ["endpoints", "organizations", "origins", "audit_operations", "markers"]
    )
    async with clients.open_producer(settings) as producer:
        fanout = Fanout(
            runtime, BufferedProducer(producer, settings, AdaptiveLinger(max_seconds=0.01)), config_cache
        )
        await run_until_first_completes(fanout.run(), config_cache.run_refresh_loop())
