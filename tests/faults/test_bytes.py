"""Any bytes that a producer sends are delivered unchanged or rejected, and never block a partition."""

import asyncio
import base64
import json
import time

import confluent_kafka
import pytest

from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.core.envelopes import MAX_RECORD_BYTES
from tidings.core.json_text import MAX_DEPTH
from tidings.kafka.topology import get_partition

RAW_JSON_VALUES = [
    b'{"wei":18446744073709551617,"amount":10.10}',
    b'{"tiny":1e-400,"huge":1E+400,"zero":-0.0,"long":' + b"9" * 5000 + b"}",
    '{ "z": "żółć é́",\r\n\t"a": "\\u00e9\\/🎉",\n  "z": [ 1 , 2 ] }'.encode(),
    b'{"nul":"\\u0000","\\u0000":"\\ud83c\\udf89","line":"\xe2\x80\xa8"}',
]
# Escaped as inside a JSON string.
EDGE_CASE_STRINGS = [
    r"\u0000",
    r"a\ud800",
    r"\udfff\ud800",
    r"\u001f",
    r"\uffff",
    r"'; --\\",
    "%s{}🎉",
    "x" * 256,
    "",
]
PLACEHOLDER = "TEXT"


def encode_with_raw_data(record, data):
    return json.dumps(record | {"data": PLACEHOLDER}).encode().replace(b'"TEXT"', data)


async def produce_with_librdkafka(engine, kind, *records, settings=None, **options):
    def produce():
        delivery_errors, brokers = [], {"bootstrap.servers": engine.brokers, "message.max.bytes": 100_000_000}
        producer = confluent_kafka.Producer(brokers | {"enable.idempotence": True} | (settings or {}))
        for record in records:
            value = record if isinstance(record, bytes) else json.dumps(record)
            producer.produce(
                engine.get_topic_name(kind),
                value,
                on_delivery=lambda error, _: delivery_errors.append(error),
                **options,
            )
        assert (producer.flush(60), delivery_errors) == (0, [None] * len(records))

    await asyncio.to_thread(produce)


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


@pytest.fixture
async def mock_endpoint(tenant, receiver):
    """A mock endpoint that is subscribed to the tenant's payments and messages."""
    mock_endpoint = receiver.create_endpoint()
    await asyncio.gather(
        tenant.create_message_endpoint(mock_endpoint), tenant.create_payment_webhook(mock_endpoint)
    )
    return mock_endpoint


async def test_a_messages_data_arrives_byte_for_byte_on_every_attempt(engine, tenant, receiver):
    attempted_ids = set()
    mock_endpoint = receiver.create_endpoint(
        default_response=lambda request: (
            200 if request.id in attempted_ids else attempted_ids.add(request.id) or 500
        )
    )
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    for data in RAW_JSON_VALUES:
        await engine.produce("messages", encode_with_raw_data(tenant.build_message(), data))
        await tenant.key.post("/v1/publish/messages", encode_with_raw_data({"type": "unstamped"}, data))
    deliveries = await tenant.wait_for_deliveries(endpoint, "delivered", 2 * len(RAW_JSON_VALUES))
    for data in RAW_JSON_VALUES:
        assert sum(request.body.endswith(b'"data":%b}' % data) for request in mock_endpoint.requests) == 4
    stored_bodies = {
        (await tenant.key.get(f"/v1/deliveries/{delivery['id']}"))["body"].encode() for delivery in deliveries
    }
    assert stored_bodies == {request.body for request in mock_endpoint.requests}


async def test_a_payments_number_literals_are_preserved_by_automatic_and_manual_retries(
    engine, tenant, receiver
):
    mock_endpoint = receiver.create_endpoint(500, 500, 500)
    endpoint = await tenant.create_payment_webhook(mock_endpoint)
    await engine.produce("payments", encode_with_raw_data(tenant.build_payment(), RAW_JSON_VALUES[0]))
    [dead] = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    await tenant.key.post(f"/v1/webhooks/{endpoint['id']}/retry", {"deliveryId": dead["id"]})
    [body] = {request.body for request in await mock_endpoint.wait_for_requests(4)}
    assert RAW_JSON_VALUES[0][1:-1] in body


def generate_edge_case_records(tenant):
    """Yield (kind, value) pairs, each with one of EDGE_CASE_STRINGS in one field."""
    actor = {"type": "user", "uid": "u", "name": "n", "email": "n@example.com"}
    for text in EDGE_CASE_STRINGS:
        changes_by_kind = {
            "messages": [
                {"id": PLACEHOLDER},
                {"key": PLACEHOLDER},
                {"type": PLACEHOLDER},
                {"data": {PLACEHOLDER: PLACEHOLDER}},
                {PLACEHOLDER: 1},
            ],
            "payments": [
                {"id": PLACEHOLDER},
                {"paymentId": PLACEHOLDER},
                {"actionId": PLACEHOLDER},
                {"data": {PLACEHOLDER: PLACEHOLDER}},
            ],
            "audit": [
                *({name: PLACEHOLDER} for name in ("uid", "operation", "ip")),
                *({"actor": actor | {name: PLACEHOLDER}} for name in actor),
                {"resources": [{"type": PLACEHOLDER, "uid": PLACEHOLDER}]},
                {"details": {PLACEHOLDER: PLACEHOLDER}},
            ],
        }
        for kind, changes in changes_by_kind.items():
            for change in changes:
                valid_records = {"messages": tenant.build_message(), "audit": tenant.build_audit_record()}
                record = valid_records.get(kind) or tenant.build_payment(make_unique_id("pay"))
                yield kind, json.dumps(record | change).replace(PLACEHOLDER, text).encode()


async def test_kafka_and_http_validate_edge_case_strings_identically_in_every_field(engine, receiver):
    kafka_tenant, http_tenant, mock_endpoint = (
        await engine.create_tenant(),
        await engine.create_tenant(),
        receiver.create_endpoint(),
    )
    for create_endpoint in (
        kafka_tenant.create_message_endpoint,
        kafka_tenant.create_payment_webhook,
        kafka_tenant.create_audit_webhook,
    ):
        await create_endpoint(mock_endpoint)
    records = list(generate_edge_case_records(kafka_tenant))
    for kind in "messages", "payments", "audit":
        await engine.produce(kind, *(value for record_kind, value in records if record_kind == kind))
    error_codes = {}
    for (kind, value), (_, http_value) in zip(records, generate_edge_case_records(http_tenant), strict=True):
        status, code = (await engine.operator.call("POST", f"/v1/publish/{kind}", http_value)).status_and_code
        assert status in (202, 400), http_value
        error_codes |= {value: code} if code else {}
    accepted_count = len(records) - len(error_codes)
    assert min(accepted_count, len(error_codes)) > 20

    async def get_reject_codes():
        rejects = map(json.loads, await engine.read_records("rejects"))
        codes = {base64.b64decode(reject["valueBase64"]): reject["code"] for reject in rejects}
        return error_codes.keys() <= codes.keys() and {
            value: codes[value] for _, value in records if value in codes
        }

    assert await wait_until(get_reject_codes) == error_codes
    assert "INTERNAL" not in error_codes.values()

    async def get_terminal_deliveries():
        query = """select d.id, d.state from events e left join deliveries d on d.event = e.id
            where e.owner = any($1) and e.type not like '%webhook%' and e.type not like '%endpoint%'"""
        owners = f"project:{kafka_tenant.project}", f"organization:{kafka_tenant.organization}"
        rows = await engine.db.fetch(query, owners)
        return sum(row["state"] in ("delivered", "skipped") for row in rows) == accepted_count and rows

    # An audit entry with an unknown operation is stored, but no endpoint subscribes to it.
    delivered_ids = [
        row["id"]
        for row in await wait_until(get_terminal_deliveries, interval=0.2)
        if row["state"] == "delivered"
    ]
    details = await asyncio.gather(*(engine.operator.get(f"/v1/deliveries/{id_}") for id_ in delivered_ids))
    assert {detail["body"].encode() for detail in details} == {
        request.body for request in mock_endpoint.requests
    }
    await kafka_tenant.user.get(f"/v1/organizations/{kafka_tenant.organization}/audit-log")


async def test_a_record_at_the_size_limit_is_delivered_and_records_over_a_limit_are_rejected(
    engine, tenant, mock_endpoint
):
    def build_record_of_size(size, record):
        padding_bytes = size - len(encode_with_raw_data(record, b'{"a":""}'))
        return encode_with_raw_data(
            record, b'{"a":"%b"}' % (b'\\"' * (padding_bytes // 2) + b"x" * (padding_bytes % 2))
        )

    parent = {"paymentId": "parent", "leg": 1, "legs": 2}  # so that one record makes two events
    await engine.produce(
        "payments",
        build_record_of_size(MAX_RECORD_BYTES, tenant.build_payment(type="submitted", parent=parent)),
    )
    await engine.produce(
        "messages", *[build_record_of_size(MAX_RECORD_BYTES, tenant.build_message(key="k"))] * 20
    )
    assert (
        sum(len(request.body) > MAX_RECORD_BYTES for request in await mock_endpoint.wait_for_requests(22))
        >= 20
    )
    invalid_bodies = {
        "RECORD_TOO_LARGE": build_record_of_size(MAX_RECORD_BYTES + 1, tenant.build_message()),
        "RECORD_TOO_DEEP": encode_with_raw_data(tenant.build_message(), b"[" * MAX_DEPTH + b"]" * MAX_DEPTH),
        "TOO_MANY_RECORDS": [tenant.build_message()] * 1001,
    }
    for code, body in [*invalid_bodies.items(), ("RECORD_TOO_DEEP", b"[" * 1_000_000)]:
        assert (await engine.operator.call("POST", "/v1/publish/messages", body)).status_and_code[1] == code


async def test_tenants_that_use_the_same_ids_are_isolated(engine, receiver):
    tenants = {index: (await engine.create_tenant(), receiver.create_endpoint()) for index in range(2)}
    for tenant, mock_endpoint in tenants.values():
        endpoint_factories = (
            tenant.create_payment_webhook,
            tenant.create_message_endpoint,
            tenant.create_audit_webhook,
        )
        await asyncio.gather(*(create_endpoint(mock_endpoint) for create_endpoint in endpoint_factories))
    for index, (tenant, _) in tenants.items():
        parent = {"parent": {"paymentId": "whole", "leg": 1, "legs": 2}} if index else {}
        await engine.produce("payments", tenant.build_payment("same", id="same", data={"n": index}, **parent))
        await engine.produce("messages", tenant.build_message(key="same", id="same", data={"n": index}))
        await engine.produce("audit", tenant.build_audit_record(uid="same", details={"n": index}))
    for index, (_, mock_endpoint) in tenants.items():
        bodies = [request.json for request in await mock_endpoint.wait_for_requests(3)]
        assert [(body.get("data") or body["unmapped"])["n"] for body in bodies] == [index] * 3
        assert [body.get("version") or body.get("sequence", 1) for body in bodies] == [1] * 3


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_a_compressed_batch_is_read_and_its_oversized_record_is_rejected(
    engine, tenant, mock_endpoint, codec
):
    huge = encode_with_raw_data(tenant.build_message(id="huge"), b'"%b"' % (b"0" * 20_000_000))
    records = (
        tenant.build_message("before", data="a" * 500),
        huge,
        tenant.build_message("after", data="a" * 500),
    )
    await produce_with_librdkafka(
        engine, "messages", *records, settings={"compression.type": codec}, partition=2
    )
    assert {request.json["type"] for request in await mock_endpoint.wait_for_requests(2)} == {
        "before",
        "after",
    }
    query = "select count(*) from record_outcomes where reason = 'RECORD_TOO_LARGE' and message like $1"
    await wait_until(lambda: engine.db.fetchval(query, f"%{len(huge)} bytes%"))


@pytest.mark.parametrize(
    "record_options",
    [
        {"headers": [(b"\xff\xfe", b"name is not UTF-8")]},
        {"headers": [("trace", b"\xff\xfe"), ("id", b"\xff"), ("", None), ("tidings-origin", b"\xff")]},
        {"headers": [("id", b"0" * 10_000_000)]},
        {"headers": [("id", b"0" * 1000)] * 5000},
        {"key": b"\xff" * 10_000_000},
    ],
    ids=["header name", "header values", "huge header", "many headers", "huge key"],
)
async def test_an_invalid_or_oversized_key_or_header_does_not_block_forwarding(
    engine, tenant, mock_endpoint, record_options
):
    records = [
        tenant.build_payment(id=event_type, type=event_type) for event_type in ("created", "submitted")
    ]
    other_partition = (get_partition("pay_1", 4) + 1) % 4
    options = {"settings": {"compression.type": "zstd"}, "partition": other_partition}
    await produce_with_librdkafka(engine, "payments", *records, **options, **record_options)
    versions = {
        request.json["type"]: request.json["version"] for request in await mock_endpoint.wait_for_requests(2)
    }
    assert versions == {"payment.created": 1, "payment.submitted": 2}


async def test_an_id_header_too_long_for_hex_rejects_its_record(engine, tenant, mock_endpoint):
    await engine.produce("messages", tenant.build_message("bad"), headers=[("id", b"\xff" * 128)])
    await engine.produce("messages", tenant.build_message("good"))
    assert [request.json["type"] for request in await mock_endpoint.wait_for_requests()] == ["good"]
    query = "select reason from record_outcomes where owner = $1"
    assert (
        await wait_until(lambda: engine.db.fetchval(query, f"project:{tenant.project}")) == "INVALID_RECORD"
    )


async def test_an_aborted_transaction_sends_nothing_and_uses_no_version(engine, tenant, mock_endpoint):
    def produce():
        settings = {
            "bootstrap.servers": engine.brokers,
            "transactional.id": make_unique_id("tx"),
            "log_level": 0,
        }
        producer = confluent_kafka.Producer(settings)
        producer.init_transactions(60)
        for event_type, commit in ("failed", False), ("created", True), ("cancelled", False):
            producer.begin_transaction()
            producer.produce(
                engine.get_topic_name("payments"),
                json.dumps(tenant.build_payment(type=event_type)),
                partition=3,
            )
            producer.flush(60)
            (producer.commit_transaction if commit else producer.abort_transaction)(60)

    await asyncio.to_thread(produce)
    query = """select watermark > $1 from checkpoints
        where (stage, topic, partition) = ('sequencer', 'payments', 3)"""
    now = int(time.time() * 1000)
    await wait_until(lambda: engine.db.fetchval(query, now))  # the last offset is a transaction marker
    assert (
        sum(tenant.project.encode() in value for value in await engine.read_records("payments") if value) >= 1
    )
    await engine.produce("payments", tenant.build_payment(type="submitted"), partition=3)
    versions = {
        request.json["type"]: request.json["version"] for request in await mock_endpoint.wait_for_requests(2)
    }
    assert versions == {"payment.created": 1, "payment.submitted": 2}
