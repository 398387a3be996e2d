"""Measures the bytes that one event adds to Kafka and PostgreSQL."""

import json
import random
import uuid
from functools import partial

from tests.bench import http_load, load

WORDS = "monthly annual seat storage support overage standard premium region transfer backup license".split()  # noqa: SIM905
TABLE_BYTES_QUERY = """
    select sum(pg_total_relation_size(oid))::bigint from pg_class
    where relkind = 'r' and relnamespace = current_schema()::regnamespace
"""


def build_invoice(generator, tenant):
    """Returns a message of about 1,000 bytes, with random ids, amounts and descriptions."""

    def generate_id(prefix):
        return f"{prefix}_{generator.randbytes(8).hex()}"

    lines = [
        {
            "id": generate_id("line"),
            "description": " ".join(generator.sample(WORDS, 3)),
            "quantity": generator.randint(1, 50),
            "unitAmount": generator.randint(100, 99_999),
            "taxRate": generator.choice([0, 0.07, 0.19]),
        }
        for _ in range(6)
    ]
    invoice = {
        "id": generate_id("invoice"),
        "customer": {"id": generate_id("customer"), "email": f"{generate_id('billing')}@example.com"},
        "status": "paid",
        "currency": generator.choice(["EUR", "USD", "GBP"]),
        "total": sum(line["quantity"] * line["unitAmount"] for line in lines),
        "lines": lines,
    }
    record = {"id": str(uuid.uuid4()), "projectId": tenant, "type": "invoice.paid", "data": invoice}
    return tenant, record["id"].encode(), json.dumps(record, separators=(",", ":")).encode()


async def get_stored_bytes(bench):
    """Vacuums first, as autovacuum soon would. A burst passes through the backlog and leaves dead rows."""
    await bench.engine.db.execute("vacuum")
    segments = bench.servers.kafka.directory.glob(f"*/data/{bench.engine.prefix}.*/*.log")
    return sum(path.stat().st_size for path in segments), await bench.engine.db.fetchval(TABLE_BYTES_QUERY)


async def measure_storage(bench, count, publish, subscribed_count=1, unsubscribed_count=0, warms_up=False):
    """If `warms_up` is true, publishes twice and measures only the second time.

    A burst enlarges the backlog's indexes once, and later bursts reuse that space.
    """
    endpoint_set = await bench.create_endpoint_set(
        1, endpoints_per_tenant=subscribed_count + unsubscribed_count, kind="messages"
    )
    [tenant], generator = endpoint_set.tenants, random.Random(0)
    if unsubscribed_count:
        await load.unsubscribe_endpoints(bench.engine, tenant, unsubscribed_count)
    after = await get_stored_bytes(bench)
    for _ in range(2 if warms_up else 1):
        records = [build_invoice(generator, tenant) for _ in range(count)]
        await publish(bench.engine, endpoint_set, records)
        await bench.sink.wait_for_deliveries(endpoint_set.group, count * subscribed_count)
        await bench.wait_for_history()
        before, after = after, await get_stored_bytes(bench)
    return {
        "bytes published": sum(len(value) for _, _, value in records) / count,
        "bytes in Kafka": (after[0] - before[0]) / count,
        "bytes in PostgreSQL": (after[1] - before[1]) / count,
    }


async def _publish_over_http(engine, endpoint_set, records):
    await http_load.SteadyPublisher(engine, endpoint_set).publish_at_rate(records, 200, len(records))


_measure_burst = partial(measure_storage, count=10_000, publish=load.publish_to_kafka, warms_up=True)
WORKLOADS = {
    "storage": _measure_burst,
    "storage-steady": partial(measure_storage, count=10_000, publish=partial(load.publish_at_rate, rate=200)),
    "storage-zstd": partial(
        measure_storage, count=10_000, publish=partial(load.publish_at_rate, rate=200, compression="zstd")
    ),
    "storage-http": partial(measure_storage, count=10_000, publish=_publish_over_http),
    "storage-10-subscribed": partial(_measure_burst, subscribed_count=10),
    "storage-99-unsubscribed": partial(_measure_burst, unsubscribed_count=99),
}
