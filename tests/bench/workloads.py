"""The workloads. Each returns its metrics by name."""

import asyncio
import statistics
import time
from dataclasses import dataclass
from functools import partial

from tests.bench import (
    authentication,
    goals,
    http_load,
    isolation,
    latency,
    load,
    maintenance,
    many_endpoints,
    polling,
    replay,
    sources,
    storage,
    stuck_key,
    usage,
)
from tests.bench.builds import has_release_schema
from tests.bench.interfaces import Interfaces
from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.storage.config_cache import IDLE_POLL_INTERVAL_SECONDS


@dataclass
class Bench:
    servers: object
    sink: object
    engine: object
    run: object
    scale: float

    def scale_seconds(self, seconds):
        return max(round(seconds * self.scale), 1)

    def get_components(self):
        return usage.get_engine_components(self.run) | usage.get_other_components(self.servers, self.sink)

    def get_cpu_seconds(self):
        return usage.get_cpu_seconds(self.get_components())

    def get_memory_megabytes(self):
        return usage.get_memory_megabytes(usage.get_engine_components(self.run))

    async def create_endpoint_set(self, tenants, **options):
        """Returns once the engine has loaded the new configuration, so that no run includes that time."""
        endpoint_set = await load.create_endpoint_set(self.engine, self.sink, tenants, **options)
        api = self.engine.create_api_client(endpoint_set.keys[endpoint_set.tenants[-1]])

        async def is_key_accepted():
            return (await api.call("GET", "/v1/endpoints")).status == 200

        await wait_until(is_key_accepted)
        if tenants >= 1000:  # an idle worker starts to load a change only at its next poll
            await asyncio.sleep(2 * IDLE_POLL_INTERVAL_SECONDS)
        return endpoint_set

    async def wait_for_history(self):
        """Waits until the projector's watermark passes the current time."""
        now, query = (
            clock.get_time_ms(),
            "select min(watermark) > $1 from checkpoints where stage = 'projector'",
        )
        if await has_release_schema(self.engine):
            query = "select min(as_of) > $1 from positions where stage = 'projector'"
        await wait_until(lambda: self.engine.db.fetchval(query, now), timeout=300, interval=0.2)


async def measure_throughput(
    bench,
    deliveries,
    tenants=100,
    publish=load.publish_to_kafka,
    size=450,
    configure=None,
    key_count=None,
    **endpoint_options,
):
    endpoint_set = await bench.create_endpoint_set(tenants, **endpoint_options)
    if configure:
        await configure(bench.engine, endpoint_set)
    records = endpoint_set.build_records(
        int(deliveries * bench.scale) // endpoint_set.endpoints_per_tenant, size, key_count
    )

    async def publish_records():
        await publish(bench.engine, endpoint_set, records)
        return len(records)

    return await _measure_rate(bench, endpoint_set, publish_records())


async def measure_http_throughput(bench, seconds=10, tenants=100, **endpoint_options):
    """Measures the delivery rate of the messages that wrk publishes in `seconds`."""
    endpoint_set, metrics = await bench.create_endpoint_set(tenants, kind="messages", **endpoint_options), {}

    async def publish_records():
        duration = bench.scale_seconds(seconds)
        accepted_count, failed_count = await http_load.run_wrk(bench.engine, endpoint_set, duration)
        metrics.update({"accepted a second": accepted_count / duration, "failed requests": failed_count})
        return accepted_count

    return await _measure_rate(bench, endpoint_set, publish_records()) | metrics


async def _measure_rate(bench, endpoint_set, publishing):
    """`publishing` is a coroutine that publishes to `endpoint_set` and returns the record count."""

    async def wait_for_deliveries():
        await bench.sink.wait_for_count(
            endpoint_set.group, await publishing * endpoint_set.endpoints_per_tenant
        )

    before, started_at, peak_megabytes = bench.get_cpu_seconds(), time.time(), 0
    completion = asyncio.create_task(wait_for_deliveries())
    while not completion.done():
        await asyncio.wait([completion], timeout=4)  # sampling memory costs CPU
        peak_megabytes = max(peak_megabytes, bench.get_memory_megabytes())
    completion.result()
    await bench.wait_for_history()
    stats = bench.sink.pop_stats(endpoint_set.group)
    return {
        "a second": stats.count / (stats.last_received_at - started_at),
        "MB": peak_megabytes,
        "connections": stats.connections,
        **usage.divide_cpu_seconds(bench.get_cpu_seconds() - before, stats.count),
    }


async def measure_ordering_cost(bench):
    """Measures one endpoint with 1,000 message keys and a 100 ms receiver, without and with `ordered`."""
    unordered, ordered = [
        await measure_throughput(
            bench, 100_000, 1, key_count=1000, kind="messages", behavior=lambda n: "slow", options=options
        )
        for options in ({}, {"ordered": True})
    ]
    return {
        "of the unordered rate": ordered["a second"] / unordered["a second"],
        **ordered,
        **{f"{name} unordered": unordered[name] for name in ("a second", "µs in sender", "µs in PostgreSQL")},
    }


async def measure_burst(bench):
    """Publishes one tenant's burst, and then one event for each of eight other tenants."""
    burst_endpoints, other_endpoints = (
        await bench.create_endpoint_set(1),
        await bench.create_endpoint_set(8, first_port_index=1),
    )
    records, started_at = burst_endpoints.build_records(int(200_000 * bench.scale)), time.time()
    await load.publish_to_kafka(bench.engine, burst_endpoints, records)
    published_at = time.time()
    await load.publish_to_kafka(bench.engine, other_endpoints, other_endpoints.build_records(8))
    wait_seconds = (
        await bench.sink.wait_for_deliveries(other_endpoints.group, 8)
    ).last_received_at - published_at
    burst_seconds = (
        await bench.sink.wait_for_deliveries(burst_endpoints.group, len(records))
    ).last_received_at - started_at
    await bench.wait_for_history()
    return {
        "of the burst's time": wait_seconds / burst_seconds,
        "s waited": wait_seconds,
        "a second": len(records) / burst_seconds,
    }


async def measure_backlog_drain(bench):
    endpoint_set, db = await bench.create_endpoint_set(100), bench.engine.db
    records = endpoint_set.build_records(int(50_000 * bench.scale))
    await db.execute(
        "insert into pauses (scope) values ('all') on conflict (scope) do update set deleted = false"
    )
    await asyncio.sleep(0.3)
    await load.publish_to_kafka(bench.engine, endpoint_set, records)
    await wait_until(
        lambda: db.fetchval("select count(*) >= $1 from backlog", len(records)), timeout=300, interval=0.5
    )
    await bench.wait_for_history()
    started_at = time.time()
    await db.execute("update pauses set deleted = true")
    ended_at = (await bench.sink.wait_for_deliveries(endpoint_set.group, len(records))).last_received_at
    await bench.wait_for_history()
    return {"a second": len(records) / (ended_at - started_at)}


async def measure_history_impact(bench):
    """Measures every interface and the throughput, with 5,000 and then 5,000,000 deliveries in history."""
    interfaces, timings, rates = Interfaces(), [], []
    async with SourceTopic(bench.engine) as source_topic:
        await interfaces.set_up(bench.engine, bench.sink, source_topic)
        for count in 5000, int(5_000_000 * bench.scale):
            await interfaces.add_history(count)
            timings.append(await interfaces.measure_latencies())
            runs = [await measure_throughput(bench, 60_000) for _ in range(3)]
            rates.append(statistics.median(run["a second"] for run in runs))
    for name, short_history_ms in timings[0].items():
        print(f"  {name}: {short_history_ms:.1f} ms, then {timings[1][name]:.1f} ms")
    return {"a second at first": rates[0], "a second after": rates[1]}


async def measure_idle_usage(bench):
    components = usage.get_engine_components(bench.run)
    await asyncio.sleep(3)
    before = usage.get_cpu_seconds(components)
    await asyncio.sleep(10)
    cpu_percent = {
        f"% in {component}": seconds * 10
        for component, seconds in (usage.get_cpu_seconds(components) - before).items()
    }
    return {
        "% of a core": sum(cpu_percent.values()),
        "MB": usage.get_memory_megabytes(components),
        **cpu_percent,
    }


# As stored. The filter matches every message, and the template's output is as large as the default body.
_FILTER_AND_TEMPLATE = {
    "filter": '{"type":{"$startsWith":"invoice."},"data":{"note":{"$neq":""},"test":{"$exist":false}}}',
    "template": '{"id":"{{id}}","text":"An {{type}} event arrived at {{timestamp}}","note":"{{data.note}}"}',
}
WORKLOADS = {
    "http": measure_http_throughput,
    "kafka": partial(measure_throughput, deliveries=80_000, kind="messages"),
    "five-endpoints": partial(measure_http_throughput, seconds=6, tenants=20, endpoints_per_tenant=5),
    "slow-receivers": partial(measure_http_throughput, behavior=lambda n: "slow"),
    "3000-origins": partial(measure_http_throughput, tenants=3000, behavior=lambda n: "slow"),
    "batches": partial(
        measure_throughput,
        deliveries=200_000,
        tenants=20,
        kind="messages",
        behavior=lambda n: "batch",
        options={"batch": {"maxEvents": 100, "maxWaitMs": 1000}},
    ),
    **latency.WORKLOADS,
    "payments": partial(measure_throughput, deliveries=100_000),
    "forwarded": partial(
        measure_throughput,
        deliveries=100_000,
        publish=partial(load.publish_to_kafka, partitioner="consistent_random"),
    ),
    "audit": partial(measure_throughput, deliveries=50_000, kind="audit"),
    "ed25519": partial(
        measure_throughput, deliveries=50_000, kind="messages", configure=authentication.use_ed25519
    ),
    "auth-and-tls": partial(
        measure_throughput, deliveries=50_000, kind="messages", configure=authentication.use_auth_and_tls
    ),
    "filter-and-template": partial(
        measure_throughput, deliveries=50_000, kind="messages", options=_FILTER_AND_TEMPLATE
    ),
    **sources.build_workloads(measure_throughput),
    "100-bytes": partial(measure_throughput, deliveries=50_000, kind="messages", size=100),
    "10-kilobytes": partial(measure_throughput, deliveries=8_000, kind="messages", size=10_000),
    "200-kilobytes": partial(measure_throughput, deliveries=800, kind="messages", size=200_000),
    "1-endpoint": partial(measure_throughput, deliveries=50_000, tenants=1),
    "1000-endpoints": partial(measure_throughput, deliveries=100_000, tenants=1000),
    "10000-endpoints": partial(measure_throughput, deliveries=10_000, tenants=10_000),
    "100000-endpoints": many_endpoints.measure_many_endpoints,
    "burst": measure_burst,
    "drain": measure_backlog_drain,
    **isolation.WORKLOADS,
    **storage.WORKLOADS,
    "replay": partial(replay.measure_replay, live_rate=200),
    "replay-low-traffic": partial(replay.measure_replay, live_rate=20),
    "ordered": measure_ordering_cost,
    "stuck-key": stuck_key.measure_stuck_key,
    "idle": measure_idle_usage,
    "history": measure_history_impact,
    "maintenance": maintenance.measure_maintenance,
    "polling": polling.measure_polling,
}
# The workloads that also run on release 0.1.0. The others need newer features or the current schema.
RELEASE_WORKLOADS = {
    *(goals.ENGINE_GROUPS.keys() - {"batches"}),
    *isolation.WORKLOADS,
    *("payments", "forwarded", "audit", "100-bytes", "10-kilobytes", "200-kilobytes"),
    *("1-endpoint", "1000-endpoints", "10000-endpoints", "burst", "drain", "idle"),
    *("storage", "storage-steady", "storage-zstd", "storage-http", "storage-10-subscribed"),
}
# These aggregate their own samples.
RUN_ONCE = {
    "stuck-key",
    "replay",
    "replay-low-traffic",
    "history",
    "maintenance",
    "polling",
    "100000-endpoints",
}
