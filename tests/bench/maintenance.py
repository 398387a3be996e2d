"""Times real runs of `rebuild` and `erase`, on one history and on another of ten times its size."""

from tests.bench import load
from tests.bench.stopwatch import Stopwatch

DELIVERY_COUNTS = 10_000, 100_000  # multiplied by `--scale`


async def measure_maintenance(bench):
    engine, stopwatch = bench.engine, Stopwatch()
    for count in (int(count * bench.scale) for count in DELIVERY_COUNTS):
        endpoint_set = await bench.create_endpoint_set(1)
        [project], records = endpoint_set.tenants, endpoint_set.build_records(count)
        await load.publish_to_kafka(engine, endpoint_set, records)
        await bench.sink.wait_for_deliveries(endpoint_set.group, count)
        await bench.wait_for_history()
        await engine.db.execute("truncate events, deliveries")
        commands = (
            ("rebuild", ["rebuild"], count),
            ("erase the project", ["erase", "--project", project], 0),
        )
        for name, arguments, expected_count in commands:
            await stopwatch.time_call(f"ms to {name}, {count:,}", engine.run_cli_json(*arguments, "--yes"))
            query = "select count(*) from events where owner = $1"
            assert await engine.db.fetchval(query, f"project:{project}") == expected_count, name
    return stopwatch.get_median_milliseconds()
