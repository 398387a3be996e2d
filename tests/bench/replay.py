"""Measures a large replay: its speed, its memory, and its effect on the latency of live traffic."""

import asyncio
import json
import time
from functools import partial

from tests.bench import isolation, load, usage
from tests.support.history import seed_history

DELIVERY_COUNT = 1_000_000  # multiplied by `--scale`
LIVE_TENANT_COUNT = 20
ROUND_SECONDS = 10
USUAL_ROUND_COUNT = 5  # before the replay
# The job is suspended for one round in this many. The machine's speed drifts during a long replay, so the
# usual latency must be sampled throughout.
SUSPENSION_INTERVAL_ROUNDS = 12
DRAIN_SECONDS = 1  # for the replays that are in transit when the job is suspended
BODY = json.dumps({"data": {"note": "x" * 430}}).encode()


async def _measure_round(bench, endpoint_set, rate, round_number):
    """Publishes live traffic for ROUND_SECONDS. Returns its latencies, and each role's memory in MB."""
    id_prefix = b'"id": "%d-' % round_number  # a repeated record id would be dropped as a duplicate
    records = [
        (tenant, key, value.replace(b'"id": "', id_prefix))
        for tenant, key, value in endpoint_set.build_records(rate * ROUND_SECONDS)
    ]
    await load.publish_at_rate(bench.engine, endpoint_set, records, rate)
    latencies = (await bench.sink.wait_for_deliveries(endpoint_set.group, len(records))).latencies
    components = usage.get_engine_components(bench.run)
    return latencies, {role: usage.get_memory_megabytes({role: components[role]}) for role in components}


async def _suspend_job(db, seconds):
    """Postpones the running job's next step. Returns False if no job is running."""
    query = "update replay_jobs set due_at = now_ms() + $1 where state = 'running' returning true"
    return bool(await db.fetchval(query, seconds * 1000))


async def measure_replay(bench, live_rate):
    """Replays one endpoint's dead deliveries, beside `live_rate` messages a second to other tenants."""
    count, db = int(DELIVERY_COUNT * bench.scale), bench.engine.db
    replayed = await bench.create_endpoint_set(1)
    live = await bench.create_endpoint_set(LIVE_TENANT_COUNT, kind="messages", first_port_index=1)
    [project] = replayed.tenants
    endpoint = await db.fetchval("select internal_id from endpoints where owner = $1", f"project:{project}")
    await seed_history(db, endpoint, count, delivered="false", failure_count=1, body=BODY)
    await db.execute("vacuum analyze", timeout=1800)
    await db.execute("checkpoint", timeout=1800)
    # The first round opens the connections.
    measure_round = partial(_measure_round, bench, live, live_rate)
    _, *usual_rounds = [await measure_round(number) for number in range(1 + USUAL_ROUND_COUNT)]

    async def run_replay():
        started_at = time.time()
        job = await bench.engine.run_cli_json("replay", "--project", project, "--yes")
        assert job["matched"] == count
        counted_at, cpu_before = time.time(), bench.get_cpu_seconds()
        stats = await bench.sink.wait_for_deliveries(replayed.group, count)
        return {
            "s to count": counted_at - started_at,
            "a second": count / (stats.last_received_at - counted_at - suspended_seconds),
            "duplicates": stats.duplicate_count,
            **{
                f"µs in {component}, with live traffic": seconds / count * 1e6
                for component, seconds in (bench.get_cpu_seconds() - cpu_before).items()
            },
        }

    replay_task, rounds, suspended_seconds = asyncio.create_task(run_replay()), [], 0
    while not replay_task.done():
        number = 1 + len(usual_rounds) + len(rounds)
        if number % SUSPENSION_INTERVAL_ROUNDS == 0 and await _suspend_job(db, DRAIN_SECONDS + ROUND_SECONDS):
            suspended_seconds += DRAIN_SECONDS + ROUND_SECONDS
            await asyncio.sleep(DRAIN_SECONDS)
            usual_rounds.append(await measure_round(number))
        else:
            rounds.append(await measure_round(number))
    usual_p99, p99 = (
        isolation.get_percentiles([latency for latencies, _ in group for latency in latencies])["p99 ms"]
        for group in (usual_rounds, rounds)
    )
    metrics = {"times its usual p99": p99 / usual_p99, "p99 ms": p99, "usual p99 ms": usual_p99}
    for role in "housekeeper", "sender", "projector":
        megabytes = [memory[role] for _, memory in rounds]
        metrics[f"MB in {role} by a quarter"] = max(megabytes[: len(megabytes) // 4 + 1])
        metrics[f"MB in {role} by the end"] = max(megabytes)
    return metrics | replay_task.result()
