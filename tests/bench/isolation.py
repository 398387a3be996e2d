"""Workloads with realistic receivers, and with tenants that compete for capacity."""

import asyncio
import itertools
import statistics
from functools import partial

from tests.bench import load

# Each latency run uses a new port, so that it finds no open connection.
_port_indexes = itertools.count(200)


def get_percentiles(latencies):
    percentiles = statistics.quantiles(latencies, n=100)
    return {f"p{percentile} ms": percentiles[percentile - 1] * 1000 for percentile in (50, 95, 99)}


async def measure_latency(bench, receiver, rate, seconds):
    """Measures the latency from Kafka to one new endpoint."""
    endpoint_set = await bench.create_endpoint_set(
        1, kind="messages", behavior=lambda _: receiver, first_port_index=next(_port_indexes)
    )
    records = endpoint_set.build_records(rate * bench.scale_seconds(seconds))
    await load.publish_at_rate(bench.engine, endpoint_set, records, rate)
    stats = await bench.sink.wait_for_deliveries(endpoint_set.group, len(records))
    megabytes = bench.get_memory_megabytes()
    return get_percentiles(stats.latencies) | {"connections": stats.connections, "MB": megabytes}


async def measure_fan_out_burst(bench, event_count=1000, endpoint_count=100, receiver="ok"):
    """Measures twenty tenants' latency while another tenant sends a burst of events to many endpoints."""
    burst_endpoints = await bench.create_endpoint_set(
        1, endpoints_per_tenant=endpoint_count, kind="messages", behavior=lambda _: receiver
    )
    other_endpoints = await bench.create_endpoint_set(20, kind="messages", first_port_index=100)
    publisher_task = asyncio.create_task(
        load.publish_at_rate(bench.engine, other_endpoints, other_endpoints.build_records(500), rate=50)
    )
    await asyncio.sleep(1)
    await load.publish_to_kafka(bench.engine, burst_endpoints, burst_endpoints.build_records(event_count))
    await publisher_task
    latencies = (await bench.sink.wait_for_deliveries(other_endpoints.group, 500)).latencies
    await bench.sink.wait_for_deliveries(burst_endpoints.group, event_count * endpoint_count)
    await bench.wait_for_history()
    return get_percentiles(latencies)


async def count_restart_duplicates(bench, receiver="very-slow", rate=50):
    """Stops each sender gracefully while a receiver gets `rate` messages a second."""
    count = 30 * rate
    endpoint_set = await bench.create_endpoint_set(1, kind="messages", behavior=lambda _: receiver)
    publisher_task = asyncio.create_task(
        load.publish_at_rate(bench.engine, endpoint_set, endpoint_set.build_records(count), rate)
    )
    await asyncio.sleep(18)
    for worker in bench.run.get_workers("sender"):
        worker.terminate()
    await publisher_task
    return {"duplicates": (await bench.sink.wait_for_deliveries(endpoint_set.group, count)).duplicate_count}


WORKLOADS = {
    "flaky-receiver": partial(measure_latency, receiver="flaky", rate=200, seconds=20),
    "jittery-receiver": partial(measure_latency, receiver="jittery", rate=500, seconds=15),
    "fan-out-burst": measure_fan_out_burst,
    "graceful-restart": count_restart_duplicates,
    # Other rates, delays and mixes, which the scheduler was not tuned on.
    "flakier-receiver": partial(measure_latency, receiver="flakier", rate=330, seconds=15),
    "erratic-receiver": partial(measure_latency, receiver="erratic", rate=270, seconds=15),
    "slow-fan-out-burst": partial(measure_fan_out_burst, event_count=600, endpoint_count=45, receiver="slow"),
    "erratic-graceful-restart": partial(count_restart_duplicates, receiver="erratic", rate=120),
}
