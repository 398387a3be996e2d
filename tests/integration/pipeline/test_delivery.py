"""A record published to Kafka arrives, signed, at an HTTPS receiver."""

import asyncio
import base64
import hashlib
import hmac
import json
from collections import defaultdict

import confluent_kafka
from standardwebhooks import Webhook

from tests.support.receiver import HANG
from tests.support.waiting import wait_until

PAYMENT_LIFECYCLE = ["created", "preparing", "awaiting_action", "submitted", "completed"]


async def test_payments_from_librdkafkas_partitioner_are_numbered_in_the_order_published(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_payment_webhook(mock_endpoint)

    def publish_payments():
        producer = confluent_kafka.Producer({"bootstrap.servers": engine.brokers})
        for step in PAYMENT_LIFECYCLE:
            for index in range(40):
                record = json.dumps(tenant.build_payment(f"pay_{index}", step))
                producer.produce(engine.get_topic_name("payments"), record, f"pay_{index}")
        assert producer.flush(30) == 0

    await asyncio.to_thread(publish_payments)
    types_by_payment = defaultdict(dict)
    for request in await mock_endpoint.wait_for_requests(200):
        types_by_payment[request.json["data"]["paymentId"]][request.json["version"]] = request.json["type"]
    expected_types = {version: f"payment.{step}" for version, step in enumerate(PAYMENT_LIFECYCLE, 1)}
    assert types_by_payment == {f"pay_{index}": expected_types for index in range(40)}


async def test_a_payment_is_signed_with_the_whole_secret(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    secret = (await tenant.create_payment_webhook(mock_endpoint))["secret"]
    await engine.produce("payments", tenant.build_payment())
    [request] = await mock_endpoint.wait_for_requests()
    signed_payload = f"{request.json['id']}.{request.headers['X-Route-Timestamp']}.".encode() + request.body
    expected = hmac.new(secret.encode(), signed_payload, hashlib.sha256).hexdigest()
    assert request.headers["X-Route-Signature"] == f"v1={expected}"
    assert request.headers["X-Route-Event-Id"] == request.json["id"]


async def test_the_standard_webhooks_library_verifies_an_audit_delivery(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    secret = (await tenant.create_audit_webhook(mock_endpoint))["secret"]
    await engine.produce("audit", tenant.build_audit_record(uid="8812"))
    [request] = await mock_endpoint.wait_for_requests()
    assert Webhook(secret).verify(request.body, dict(request.headers))["metadata"]["uid"] == "8812"
    assert request.id == "msg_audit_8812"


async def test_a_failed_attempt_is_retried_with_the_same_bytes_and_both_are_in_history(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(500)
    endpoint = await tenant.create_payment_webhook(mock_endpoint)
    await engine.publish("payments", tenant.build_payment())
    first, second = await mock_endpoint.wait_for_requests(2)
    assert (first.id, first.body) == (second.id, second.body)
    [delivery] = await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    detail = await tenant.key.get(f"/v1/deliveries/{delivery['id']}")
    assert [(attempt["trigger"], attempt["status"]) for attempt in detail["attempts"]] == [
        ("event", 500),
        ("retry", 200),
    ]
    assert detail["body"].encode() == first.body


async def test_a_record_that_is_not_json_is_rejected_and_the_next_is_delivered(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_payment_webhook(mock_endpoint)
    invalid_value = b"not json " + tenant.project.encode()
    await engine.produce("payments", invalid_value, None, tenant.build_payment(), partition=1)
    await mock_endpoint.wait_for_requests()
    rejects = [json.loads(value) for value in await engine.read_records("rejects")]
    [reject] = [reject for reject in rejects if base64.b64decode(reject["valueBase64"]) == invalid_value]
    assert (reject["topic"], reject["partition"], reject["code"]) == (
        engine.get_topic_name("payments"),
        1,
        "INVALID_JSON",
    )
    assert "not JSON" in reject["message"]


async def test_a_hanging_receiver_gets_ten_requests_and_delays_no_other_endpoint(engine, receiver):
    tenant, hanging_mock, healthy_mock = (
        await engine.create_tenant(),
        receiver.create_endpoint(default_response=HANG),
        receiver.create_endpoint(),
    )
    await asyncio.gather(
        tenant.create_message_endpoint(hanging_mock, types=["slow"]),
        tenant.create_message_endpoint(healthy_mock, types=["quick"]),
    )
    await engine.publish("messages", *[tenant.build_message("slow")] * 3000, tenant.build_message("quick"))
    await healthy_mock.wait_for_requests()
    await hanging_mock.wait_for_requests(10)
    assert hanging_mock.hanging_count == 10
    hanging_mock.default_response = 200
    hanging_mock.release()
    await wait_until(lambda: len({request.id for request in hanging_mock.requests}) == 3000)


async def test_secrets_are_encrypted_at_rest(engine, receiver):
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_audit_webhook(
        receiver.create_endpoint(), headers={"Authorization": "Splunk plaintext-token"}
    )
    row = await engine.db.fetchrow("select * from endpoints where id = $1", endpoint["id"])
    assert endpoint["secret"][6:] not in repr(dict(row))
    assert "plaintext-token" not in repr(dict(row))
