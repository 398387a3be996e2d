"""Records that Confluent's serializers and the CloudEvents SDK wrote reach a receiver through a source.

Set TIDINGS_TEST_SCHEMA_REGISTRY_URL to use a real registry for the prefixed records.
"""

import json
import os
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from cloudevents.core.bindings.kafka import to_binary_event
from cloudevents.core.v1.event import CloudEvent
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient

from tests.support.recipes import read_source_recipe
from tests.support.schema_registry import MockSchemaRegistry
from tests.support.serializers import compile_proto, create_serializer
from tests.support.source_topics import SourceTopic
from tests.support.waiting import wait_until
from tidings.registry.cache import SCHEMA_CACHE_BYTES

ORDER_ID = 2**63 - 1
TOTAL = Decimal("-12345678901234567890123456.70")
PLACED_AT = datetime(2027, 1, 4, 10, 0, 0, 120_000, UTC)
EXPECTED_ORDER = {
    "id": ORDER_ID,
    "total": str(TOTAL),
    "placed_at": "2027-01-04T10:00:00.120Z",
    "status": "PAID",
    "address": {"city": "Tromsø"},
    "labels": {"a": "b"},
}


def create_avro_case(url, topic, is_evolved, **options):
    """Returns the serializers of a key and a value, an order, and the JSON that it must become."""
    address = {"type": "record", "name": "shop.Address", "fields": [{"name": "city", "type": "string"}]}
    SchemaRegistryClient({"url": url}).register_schema(
        f"{topic}/address", Schema(json.dumps(address), "AVRO")
    )
    types = {
        "id": "long",
        "total": {"type": "bytes", "logicalType": "decimal", "precision": 28, "scale": 2},
        "placed_at": {"type": "long", "logicalType": "timestamp-millis"},
        "status": {"type": "enum", "name": "Status", "symbols": ["OPEN", "PAID"]},
        "address": "shop.Address",
        "labels": {"type": "map", "values": "string"},
    }
    fields = [{"name": name, "type": field_type} for name, field_type in types.items()]
    if is_evolved:
        fields.insert(1, {"name": "note", "type": ["null", "string"], "default": None})
    text = json.dumps({"type": "record", "name": "shop.Order", "fields": fields})
    schema = Schema(text, "AVRO", [SchemaReference("shop.Address", f"{topic}/address", 1)])
    key_schema = {"type": "record", "name": "Key", "fields": fields[:1]}
    serializers = [create_serializer(url, "AVRO", item, **options) for item in (key_schema, schema)]
    return *serializers, EXPECTED_ORDER | {"total": TOTAL, "placed_at": PLACED_AT}, EXPECTED_ORDER


def create_protobuf_case(url, topic, is_evolved, **options):
    text = """syntax = "proto3"; package shop;
        import "address.proto"; import "confluent/type/decimal.proto";
        import "google/protobuf/timestamp.proto";
        message Key { int64 id = 1; }
        message Events {
          message Refund { string reason = 1; }
          message Order {
            int64 id = 1; confluent.type.Decimal total = 2; google.protobuf.Timestamp placed_at = 3;
            Status status = 4; Address address = 5; map<string, string> labels = 6; NOTE
          }
        }
        enum Status { OPEN = 0; PAID = 1; }""".replace("NOTE", "optional string note = 7;" * is_evolved)
    address = 'syntax = "proto3"; package shop; message Address { string city = 1; }'
    get_class = compile_proto(text, {"address.proto": address})
    classes = get_class("shop.Key"), get_class("shop.Events.Order")
    total = {"value": int(str(TOTAL).replace(".", "")).to_bytes(12, signed=True), "scale": 2}
    serializers = [create_serializer(url, "PROTOBUF", item, **options) for item in classes]
    return *serializers, EXPECTED_ORDER | {"total": total, "placed_at": PLACED_AT}, EXPECTED_ORDER


def create_json_case(url, topic, is_evolved, **options):
    def build_schema(*names):
        properties = {name: {"type": "integer" if name == "id" else "string"} for name in names}
        return {"title": "Order", "type": "object", "properties": properties, "additionalProperties": False}

    schemas = build_schema("id"), build_schema("id", "status", *["note"] * is_evolved)
    order = {"id": ORDER_ID, "status": "PAID"}
    return *(create_serializer(url, "JSON", schema, **options) for schema in schemas), order, order


CASES = {"avro": create_avro_case, "protobuf": create_protobuf_case, "json": create_json_case}


@asynccontextmanager
async def open_sources(engine, receiver):
    """Yields a topic with a source for each of CASES, and the endpoint that receives their messages."""
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint)
    async with AsyncExitStack() as stack:
        topics = {name: await stack.enter_async_context(SourceTopic(engine, 1)) for name in CASES}
        for name, topic in topics.items():
            record = {
                "projectId": tenant.project,
                "type": name,
                "key": name + "{{key.id}}",
                "data": "{{value}}",
            }
            body = {"topic": topic.name, "kind": "messages", "record": record}
            await engine.operator.put(f"/admin/v1/sources/{topic.name}", body)
        yield topics, mock_endpoint


def serialize_orders(url, topics, **options):
    """Returns records of a schema and of its successor for each topic, and the messages that they become."""
    records, expected_messages = [], {}
    for name, topic in topics.items():
        for sequence, note in enumerate([{}, {"note": "evolved"}], start=1):
            serialize_key, serialize_value, order, expected = CASES[name](
                url, topic.name, bool(note), **options
            )
            headers = []
            key = serialize_key(topic.name, {"id": ORDER_ID}, headers, is_key=True)
            records.append((topic, serialize_value(topic.name, order | note, headers), key, headers))
            expected_messages[f"{name}{ORDER_ID}", sequence] = expected | note
    return records, expected_messages


async def produce_records(records):
    for topic, value, key, headers in records:
        await topic.produce(value, key=key, headers=headers)


async def assert_messages_arrive(mock_endpoint, expected_messages):
    requests = await mock_endpoint.wait_for_requests(len(expected_messages))
    bodies = [json.loads(request.body, parse_float=str) for request in requests]
    assert {(body["key"], body["sequence"]): body["data"] for body in bodies} == expected_messages
    for request in requests:
        assert b'"total":"' not in request.body  # a number, which `parse_float` made a string


@pytest.mark.slow
async def test_prefixed_records_of_evolving_schemas_arrive_with_their_values(new_engine, receiver):
    with MockSchemaRegistry() as registry:
        url = os.environ.get("TIDINGS_TEST_SCHEMA_REGISTRY_URL", registry.url)
        engine = await new_engine(schema_registry_url=url)
        await engine.start()
        async with open_sources(engine, receiver) as (topics, mock_endpoint):
            records, expected_messages = serialize_orders(url, topics)
            assert len({value[:5] for _, value, _, _ in records}) == len(records)
            await produce_records(records)
            await assert_messages_arrive(mock_endpoint, expected_messages)


@pytest.mark.slow
async def test_records_with_header_ids_wait_for_the_registry_and_none_is_rejected(new_engine, receiver):
    with MockSchemaRegistry(login=("reader", "hunter2")) as registry:
        engine = await new_engine(schema_registry_url=registry.url)
        await engine.start()
        async with open_sources(engine, receiver) as (topics, mock_endpoint):

            async def wait_for_errors(text):
                async def has_errors():
                    sources = (await engine.operator.get("/admin/v1/sources"))["items"]
                    return [text in str(source.get("error")) for source in sources] == [True] * len(topics)

                await wait_until(has_errors, interval=0.2)

            records, expected_messages = serialize_orders(registry.url, topics, uses_header=True)
            assert all(len(headers) == 2 for *_, headers in records)
            registry.forced_response = 503, {}
            await produce_records(records)
            await wait_for_errors("status 503")
            registry.forced_response = 401, {"error_code": 401}
            await wait_for_errors("refused the login")
            assert mock_endpoint.requests == []

            registry.forced_response = None
            await assert_messages_arrive(mock_endpoint, expected_messages)
            assert await engine.read_records("rejects") == []

            await topics["avro"].produce((999).to_bytes(5))
            [reject] = await wait_until(lambda: engine.read_records("rejects"), interval=0.2)
            assert b"schema 999: it is not in the schema registry" in reject
            assert "hunter2" not in engine.read_log()


@pytest.mark.slow
async def test_a_batch_whose_schemas_exceed_the_cache_is_delivered(new_engine, receiver):
    schema_bytes = 1_000_000
    with MockSchemaRegistry() as registry:
        prefixes = [
            registry.register_schema(f"s{index}", {"type": "null", "doc": f"{index:x<{schema_bytes}}"})
            for index in range(3 * SCHEMA_CACHE_BYTES // schema_bytes)
        ]
        engine = await new_engine(schema_registry_url=registry.url)
        await engine.start()
        tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
        await tenant.create_message_endpoint(mock_endpoint)
        async with SourceTopic(engine, 1) as topic:
            for prefix in prefixes:
                await topic.produce(prefix)
            record = {"projectId": tenant.project, "type": "t", "data": {"offset": "{{offset}}"}}
            body = {"topic": topic.name, "kind": "messages", "record": record, "start": "earliest"}
            await engine.operator.put(f"/admin/v1/sources/{topic.name}", body)
            requests = await mock_endpoint.wait_for_requests(len(prefixes))
    assert sorted(request.json["data"]["offset"] for request in requests) == list(range(len(prefixes)))


async def test_the_cloudevents_recipe_delivers_each_event_once(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint)
    [recipe] = map(json.loads, read_source_recipe("CloudEvents", "json"))
    async with SourceTopic(engine, 1) as topic:
        path = f"/admin/v1/sources/{topic.name}"
        await engine.operator.put(path, recipe | {"topic": topic.name})
        await topic.produce({"is": "not a CloudEvent"})
        for source, subject in ("/a", "order-7"), ("/a", "order-7"), ("/b", "order-7"), ("/c", None):
            attributes = {"id": "1", "source": source, "type": "order.paid", "tenant": tenant.project}
            attributes |= {"subject": subject} if subject else {}
            message = to_binary_event(CloudEvent(attributes, {"id": ORDER_ID, "source": source}))
            await topic.produce(message.value, key=message.key, headers=list(message.headers.items()))
        bodies = [request.json for request in await mock_endpoint.wait_for_requests(3)]
        await engine.operator.delete(path)
    bodies.sort(key=lambda body: body["data"]["source"])
    assert [(body["type"], body.get("key"), body.get("sequence"), body["data"]) for body in bodies] == [
        ("order.paid", "order-7", 1, {"id": ORDER_ID, "source": "/a"}),
        ("order.paid", "order-7", 2, {"id": ORDER_ID, "source": "/b"}),
        ("order.paid", None, None, {"id": ORDER_ID, "source": "/c"}),
    ]
