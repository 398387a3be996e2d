"""An endpoint receives exactly the records published after its activation, regardless of clock skew."""

import asyncio
import socket

import pytest
from aiokafka import AIOKafkaProducer

from tests.support.outcomes import get_outcomes, wait_for_terminal_deliveries
from tests.support.tenants import make_unique_id
from tidings import settings
from tidings.control.endpoints.importer.service import import_endpoints
from tidings.runtime import Runtime
from tidings.storage import endpoints


async def set_database_clock_skew(engine, skew_ms):
    await engine.db.execute(
        f"""create or replace function now_ms() returns bigint language sql volatile
        return (extract(epoch from clock_timestamp()) * 1000)::bigint + {skew_ms}"""
    )


async def publish_to_all_kinds(tenant, label):
    await asyncio.gather(
        tenant.engine.publish("payments", tenant.build_payment(label)),
        tenant.engine.publish("audit", tenant.build_audit_record(uid=label)),
        tenant.engine.publish("messages", tenant.build_message(key=label)),
    )


async def run_activation_scenario(tenant, receiver, import_endpoint):
    """Publish around each kind of activation. Return each endpoint, its mock_endpoint and its expected
    labels."""
    mock_endpoints = [receiver.create_endpoint() for _ in range(6)]
    await publish_to_all_kinds(tenant, "before-create")
    created = await asyncio.gather(
        tenant.create_payment_webhook(mock_endpoints[0]),
        tenant.create_audit_webhook(mock_endpoints[1]),
        tenant.create_message_endpoint(mock_endpoints[2]),
    )
    imported = [{"id": f"{tenant.project}-{index}"} for index in range(3)]
    await asyncio.gather(
        import_endpoint(tenant, "payments", url=mock_endpoints[3].url, policyId=None, **imported[0]),
        import_endpoint(tenant, "audit", url=mock_endpoints[4].url, events=["release.create"], **imported[1]),
        import_endpoint(tenant, "messages", url=mock_endpoints[5].url, **imported[2]),
    )

    async def set_enabled(enabled):
        audit_path = f"/v1/organizations/{tenant.organization}/webhooks/{created[1]['id']}"
        await asyncio.gather(
            tenant.user.patch(audit_path, {"enabled": enabled}),
            tenant.key.patch(f"/v1/endpoints/{created[2]['id']}", {"enabled": enabled}),
        )

    await set_enabled(False)
    await publish_to_all_kinds(tenant, "while-disabled")
    await set_enabled(True)
    await publish_to_all_kinds(tenant, "after-enable")
    await set_enabled(True)  # already enabled, so its start offsets must stay
    both_labels, last_label = {"while-disabled", "after-enable"}, {"after-enable"}
    expected_labels = [both_labels, last_label, last_label, both_labels, both_labels, both_labels]
    return zip([*created, *imported], mock_endpoints, expected_labels, strict=True)


async def test_clock_skew_in_either_direction_does_not_change_what_is_sent(
    new_engine, receiver, import_endpoint
):
    engine = await new_engine(partitions=2)
    await engine.start("api")  # the other roles start last, so no event is routed while disabled
    cases = []
    for skew_ms in 20_000, -20_000:
        await set_database_clock_skew(engine, skew_ms)
        cases += await run_activation_scenario(await engine.create_tenant(), receiver, import_endpoint)
    await set_database_clock_skew(engine, 0)
    await engine.start("sequencer", "fanout", "sender", "projector")
    labels, actual = ("before-create", "while-disabled", "after-enable"), []
    for endpoint, mock_endpoint, _ in cases:
        await wait_for_terminal_deliveries(engine, endpoint, len(labels))
        actual.append(
            {
                label
                for label in labels
                for request in mock_endpoint.requests
                if label.encode() in request.body
            }
        )
    assert actual == [expected for *_, expected in cases]


@pytest.mark.parametrize("is_listening", [False, True], ids=["refused", "no-response"])
async def test_an_endpoint_is_created_while_kafka_is_unavailable(
    engine, tenant, receiver, monkeypatch, is_listening
):
    monkeypatch.setattr("tidings.kafka.end_offsets.READ_TIMEOUT_SECONDS", 0.2)
    line = (
        b'{"kind": "messages", "id": "ep_1", "projectId": "%s", "url": "%s", "secret": "%s", "enabled": true}'
    )
    mock_endpoint = receiver.create_endpoint()
    line %= tenant.project.encode(), mock_endpoint.url.encode(), b"A" * 32
    with socket.socket() as broker:
        broker.bind(("127.0.0.1", 0))
        if is_listening:
            broker.listen()
        environ = engine.build_environ(kafka_brokers=f"127.0.0.1:{broker.getsockname()[1]}")
        runtime = Runtime(settings.read_settings(environ), engine.db, engine.settings.partitions)
        await import_endpoints(runtime, [(1, line)], apply=True)
    [endpoint] = await endpoints.find_endpoints(engine.db, owners=[f"project:{tenant.project}"])
    assert endpoint.start_offsets == b""
    await engine.publish("messages", tenant.build_message())
    await mock_endpoint.wait_for_requests()


async def test_a_record_behind_an_open_transaction_still_precedes_the_endpoint(engine, tenant, receiver):
    async with (
        AIOKafkaProducer(bootstrap_servers=engine.brokers, transactional_id=make_unique_id("tx")) as producer,
        producer.transaction(),
    ):
        await producer.send_and_wait(engine.get_topic_name("messages"), None, key=b"tombstone", partition=0)
        await engine.produce("messages", tenant.build_message("before"), partition=0)
        endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    await engine.produce("messages", tenant.build_message("after"), partition=0)
    assert await get_outcomes(engine, endpoint, 2) == [("after", "delivered"), ("before", "before_enabled")]
