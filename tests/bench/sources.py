"""The delivery rate of a source, as a share of the rate of the engine's own topic."""

import json
from functools import cache, partial

from tests.bench import load
from tests.support.schema_registry import MockSchemaRegistry
from tests.support.serializers import create_flat_serializer
from tests.support.source_topics import SourceTopic

DELIVERY_COUNT = 80_000
# It yields the record that the `kafka` workload publishes, except that the id is the record's position.
TEMPLATE = {
    "projectId": "{{value.tenant}}",
    "type": "invoice.{{value.status}}",
    "data": {"note": "{{value.note}}"},
}
FILTER = {"value": {"status": {"$neq": "draft"}}}


@cache
def _start_registry():
    """The registry's thread runs until the process exits, because an engine outlives a run."""
    return MockSchemaRegistry().__enter__()


async def _create_serializer(bench, schema_type):
    if schema_type is None:
        return lambda topic, row: json.dumps(row).encode()
    url = _start_registry().url
    if "TIDINGS_SCHEMA_REGISTRY_URL" not in bench.engine.environ:
        bench.engine.environ["TIDINGS_SCHEMA_REGISTRY_URL"] = url
        await bench.run.stop()
        bench.run = await bench.engine.start()
    return create_flat_serializer(url, schema_type, {"tenant": "", "status": "", "note": ""})


async def measure_source(measure_throughput, schema_type, bench):
    """`schema_type` is None for plain JSON. Both rates are measured on one engine, one after the other."""
    serialize, source_records = await _create_serializer(bench, schema_type), []
    own_topic = await measure_throughput(bench, DELIVERY_COUNT, kind="messages")

    async def create_source(engine, endpoint_set):
        await topic.put_source(TEMPLATE, filter=FILTER)
        for tenant, key, value in endpoint_set.build_records(int(DELIVERY_COUNT * bench.scale)):
            row = {"tenant": tenant, "status": "paid", "note": json.loads(value)["data"]["note"]}
            source_records.append((tenant, key, serialize(topic.name, row)))
        await topic.wait_until_read()

    async def publish(engine, endpoint_set, _):
        await load.publish_to_kafka(engine, endpoint_set, source_records, topic=topic.name)

    partition_count = await bench.engine.db.fetchval("select partition_count from installation")
    async with SourceTopic(bench.engine, partition_count) as topic:
        source = await measure_throughput(
            bench, DELIVERY_COUNT, kind="messages", configure=create_source, publish=publish
        )
    return {
        "of the own topic's rate": source["a second"] / own_topic["a second"],
        **source,
        **{f"{name} from the own topic": own_topic[name] for name in ("a second", "µs in sequencer")},
    }


def build_workloads(measure_throughput):
    return {
        f"{name}-source": partial(measure_source, measure_throughput, schema_type)
        for name, schema_type in {"json": None, "avro": "AVRO", "protobuf": "PROTOBUF"}.items()
    }
