"""Measures a worker's start, and one configuration change, in an installation with many endpoints."""

import asyncio
import statistics
import time

from tests.bench import load, usage
from tests.support.config_reads import count_refresh_rows
from tests.support.waiting import wait_until
from tidings.storage.config_loader import TABLE_NAMES, ConfigLoader

ENDPOINT_COUNT = 100_000  # multiplied by `--scale`
ENDPOINTS_PER_TENANT = 2
CHANGE_COUNT = 20
# The roles that cache the endpoints, and one that does not.
REPORTED_ROLES = "api", "fanout", "sender", "housekeeper", "sequencer"

_INSERT_HEALTH_SQL = """
    insert into endpoint_health (endpoint, generation, consecutive_dead_deliveries,
        consecutive_failed_attempts, failing_notified, disabled, last_attempt_at, last_status, counted_until)
    select internal_id, 0, 0, 1, false, false, now_ms(), 500, 0 from endpoints on conflict do nothing"""
_NO_LOAD_IN_PROGRESS_SQL = """select not exists (
    select from pg_stat_activity where datname = current_database() and query ~ '^(declare|fetch) '
)"""


async def _measure_start(bench, endpoint_set, record):
    """Starts the stopped engine, and waits until it has delivered `record` and loaded every table."""
    started_at = time.time()
    bench.run = await bench.engine.start()
    await load.publish_to_kafka(bench.engine, endpoint_set, [record])
    await bench.sink.wait_for_deliveries(endpoint_set.group, ENDPOINTS_PER_TENANT)
    await wait_until(lambda: bench.engine.db.fetchval(_NO_LOAD_IN_PROGRESS_SQL), timeout=120, interval=0.1)
    metrics, components = {"s to start all roles": time.time() - started_at}, bench.get_components()
    for role in REPORTED_ROLES:
        worker = {role: components[role][:1]}
        metrics[f"CPU s to start one {role}"] = usage.get_cpu_seconds(worker)[role]
        metrics[f"MB in one {role}"] = usage.get_memory_megabytes(worker)
    return metrics


async def _measure_system_cpu(bench, awaitable):
    before = bench.get_cpu_seconds()
    await awaitable
    return usage.sum_system_seconds(bench.get_cpu_seconds() - before)


async def _measure_changes(bench, endpoint_set):
    """Changes one endpoint through the API. The CPU time excludes that of an idle period of equal length."""
    db, tenant, durations = bench.engine.db, endpoint_set.tenants[0], []
    api = bench.engine.create_api_client(endpoint_set.keys[tenant])
    path = f"/v1/endpoints/{(await api.get('/v1/endpoints'))['endpoints'][0]['id']}"

    async def change_endpoint(count):
        for _ in range(count):
            started_at = time.time()
            await api.patch(path, {"rateLimit": 1000 + len(durations)})
            durations.append(time.time() - started_at)

    busy_seconds = await _measure_system_cpu(bench, change_endpoint(CHANGE_COUNT))
    idle_seconds = await _measure_system_cpu(bench, asyncio.sleep(sum(durations)))
    loader = ConfigLoader("Tidings", TABLE_NAMES)
    await count_refresh_rows(db, loader)
    await change_endpoint(1)
    return {
        "CPU ms for a change, in all processes": (busy_seconds - idle_seconds) / CHANGE_COUNT * 1000,
        "ms for a change": statistics.median(durations) * 1000,
        "rows that a worker reads for a change": await count_refresh_rows(db, loader),
    }


async def measure_many_endpoints(bench):
    """Each tenant has an organization, a project and a key, and each endpoint's last attempt failed."""
    await bench.engine.stop()
    endpoint_set = await load.create_endpoint_set(
        bench.engine,
        bench.sink,
        max(int(ENDPOINT_COUNT * bench.scale) // ENDPOINTS_PER_TENANT, 1),
        endpoints_per_tenant=ENDPOINTS_PER_TENANT,
        kind="messages",
    )
    await bench.engine.db.execute(_INSERT_HEALTH_SQL)
    await bench.engine.db.execute("vacuum analyze", timeout=600)
    start_metrics = await _measure_start(bench, endpoint_set, *endpoint_set.build_records(1))
    return start_metrics | await _measure_changes(bench, endpoint_set)
