"""Steady loads over HTTP, timed from each message's publish to its arrival."""

import asyncio
from collections import Counter
from functools import partial

from tests.bench import http_load, usage
from tests.bench.isolation import get_percentiles

TIMED_SECONDS = 10  # multiplied by `--scale`
WARM_UP_SECONDS = 2
CONNECTION_WARM_UP_RATE = 1000


class _SteadyLoad:
    """Messages at a fixed rate, round-robin over tenants that have one endpoint each."""

    async def set_up(self, bench, rate, tenant_count, behavior):
        """Creates the tenants, and delivers one message to each, which opens the connections."""
        self._bench, self._rate = bench, rate
        self.endpoint_set = await bench.create_endpoint_set(tenant_count, kind="messages", behavior=behavior)
        self._hanging = {id_ for n, id_ in enumerate(self.endpoint_set.tenants) if behavior(n) == "hang"}
        self._publisher = http_load.SteadyPublisher(bench.engine, self.endpoint_set)
        self.seconds = WARM_UP_SECONDS + bench.scale_seconds(TIMED_SECONDS)
        records = self.endpoint_set.build_records(tenant_count + rate * self.seconds)
        first_records, self._records = records[:tenant_count], records[tenant_count:]
        await self._publisher.publish_at_rate(first_records, CONNECTION_WARM_UP_RATE, tenant_count)
        await self._wait_for_deliveries(first_records)
        await bench.wait_for_history()

    async def _wait_for_deliveries(self, records):
        count = sum(tenant not in self._hanging for tenant, _, _ in records)
        return await self._bench.sink.wait_for_deliveries(self.endpoint_set.group, count)

    async def measure(self):
        components, before = self._bench.get_components(), Counter()
        await self._publisher.publish_at_rate(
            self._records,
            self._rate,
            untimed_count=self._rate * WARM_UP_SECONDS,
            on_timing_start=lambda: before.update(usage.get_cpu_seconds(components)),
        )
        stats = await self._wait_for_deliveries(self._records)
        cpu_seconds, count = self._bench.get_cpu_seconds() - before, len(stats.latencies)
        return {
            **get_percentiles(stats.latencies),
            "ms of CPU": usage.sum_system_seconds(cpu_seconds) / count * 1000,
            "MB": self._bench.get_memory_megabytes(),
            "connections": stats.connections,
            **usage.divide_cpu_seconds(cpu_seconds, count),
        }


async def measure_steady_load(bench, rate, tenant_count=100, behavior=lambda index: "ok"):
    steady_load = _SteadyLoad()
    await steady_load.set_up(bench, rate, tenant_count, behavior)
    metrics = await steady_load.measure()
    # Otherwise the retries to hanging endpoints would continue during the next run.
    query = "update endpoints set deleted = true where starts_with(owner, $1)"
    await bench.engine.db.execute(query, f"project:{steady_load.endpoint_set.group}_")
    return metrics


async def measure_flood_impact(bench):
    """Measures one tenant's latency at 50 messages a second, while wrk publishes for another tenant."""
    flood_endpoints = await bench.create_endpoint_set(1, kind="messages", first_port_index=1)
    steady_load = _SteadyLoad()
    await steady_load.set_up(bench, rate=50, tenant_count=1, behavior=lambda index: "ok")
    metrics, (accepted_count, failed_count) = await asyncio.gather(
        steady_load.measure(), http_load.run_wrk(bench.engine, flood_endpoints, steady_load.seconds)
    )
    await bench.sink.wait_for_deliveries(flood_endpoints.group, accepted_count)
    await bench.wait_for_history()
    return {name: metrics[name] for name in ("p50 ms", "p95 ms", "p99 ms", "MB")} | {
        "events in the flood": accepted_count,
        "failed requests": failed_count,
    }


WORKLOADS = {
    "latency-100": partial(measure_steady_load, rate=100),
    "latency-1000": partial(measure_steady_load, rate=1000),
    "latency-3000-origins": partial(
        measure_steady_load, rate=300, tenant_count=3000, behavior=lambda index: "slow"
    ),
    "latency-1700-origins": partial(
        measure_steady_load, rate=170, tenant_count=1700, behavior=lambda index: ("ok", "jittery")[index % 2]
    ),
    "flood": measure_flood_impact,
    "hanging": partial(measure_steady_load, rate=500, behavior=lambda index: "ok" if index % 5 else "hang"),
}
