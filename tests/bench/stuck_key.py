"""Measures an ordered endpoint that has a million messages behind one failing message."""

import asyncio
import json
import statistics

from tests.bench import load, usage
from tests.support.waiting import wait_until
from tidings.tasks import run_until_first_completes

STUCK_COUNT = 1_000_000
CHUNK_SIZE = 100_000
OTHER_RATE, OTHER_SECONDS, OTHER_KEY_COUNT = 200, 10, 100


async def measure_stuck_key(bench):
    endpoint_set = await bench.create_endpoint_set(
        1, kind="messages", behavior=lambda n: "stuck", options={"ordered": True, "retryDelays": [86_400] * 5}
    )
    engine, [tenant], stuck_count = bench.engine, endpoint_set.tenants, int(STUCK_COUNT * bench.scale)
    components = usage.get_engine_components(bench.run)
    senders = [process for name in components if name.startswith("sender") for process in components[name]]
    message = {"projectId": tenant, "type": "invoice.paid", "key": "stuck", "data": {"note": "x" * 330}}
    record, metrics = (tenant, b"stuck", json.dumps(message).encode()), {"MB in the larger sender": 0}

    async def sample_memory():
        while True:
            megabytes = max(sender.memory_info().rss for sender in senders) / 1e6
            metrics["MB in the larger sender"] = max(metrics["MB in the larger sender"], megabytes)
            await asyncio.sleep(0.2)

    async def fill_and_measure():
        for start in range(0, stuck_count, CHUNK_SIZE):
            await load.publish_to_kafka(engine, endpoint_set, [record] * min(CHUNK_SIZE, stuck_count - start))
        query = """select max(sequence) = $1 from backlog
            where (endpoint, order_key) = (select endpoint, order_key from backlog limit 1)"""
        await wait_until(lambda: engine.db.fetchval(query, stuck_count), 1800, interval=1)
        await bench.wait_for_history()
        records = endpoint_set.build_records(OTHER_RATE * OTHER_SECONDS, key_count=OTHER_KEY_COUNT)
        await load.publish_at_rate(engine, endpoint_set, records, OTHER_RATE)
        stats = await bench.sink.wait_for_deliveries(endpoint_set.group, len(records))
        percentiles = statistics.quantiles(stats.latencies, n=100)
        metrics["p50 ms of other keys"], metrics["p99 ms"] = percentiles[49] * 1000, percentiles[98] * 1000
        metrics["waiting"] = await engine.db.fetchval("select count(*) from backlog where attempts = 0")

    await run_until_first_completes(fill_and_measure(), sample_memory())
    return metrics
