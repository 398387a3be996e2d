"""External changes to the engine's topics: auto-creation, malformed records and added partitions."""

import json

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewPartitions, NewTopic

from tests.support.engine import Engine
from tests.support.signals import restart_worker
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.control.installation.migrate import migrate_installation
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.topology import load_topics
from tidings.supervisor import ROLES

MALFORMED_VALUES = [
    b"hello",
    b"",
    None,
    b"\xff",
    b"{}",
    b"[1]",
    b'[{"id":"x"}]',
    b'["\xff"]',
    b'[{"a":' + b"[" * 100_000,
]
# CreateTime values: decreasing, in seconds instead of milliseconds, and zero.
TIMESTAMPS = [None, 1_700_000_000, 0, None, 1]
TYPES = "submitted", "requires_attention"


@pytest.fixture(scope="module")
async def engine(servers, receiver):
    """An engine whose payments topic was created with broker defaults, and written, before `migrate`."""
    async with Engine(servers, receiver) as dedicated_engine:
        prefix = make_unique_id("early")
        await dedicated_engine.db.execute("drop schema public cascade; create schema public")
        async with clients.open_admin_client(dedicated_engine.settings) as admin:
            await admin.delete_topics([dedicated_engine.get_topic_name(name) for name in load_topics()])
            dedicated_engine.environ = dedicated_engine.build_environ(topic_prefix=prefix)
            dedicated_engine.get_topic_name = lambda name: f"{prefix}.{name}"
            await admin.create_topics(
                [
                    NewTopic(
                        dedicated_engine.get_topic_name("payments"),
                        1,
                        1,
                        topic_configs={"retention.ms": "-1"},
                    )
                ]
            )
        for step, timestamp in enumerate(TIMESTAMPS):
            record = {"projectId": "early", "paymentId": "pay", "type": f"payment.{TYPES[step % 2]}"}
            await dedicated_engine.produce("payments", record, timestamp_ms=timestamp)
        await migrate_installation(dedicated_engine.settings)
        await dedicated_engine.start(*ROLES)
        yield dedicated_engine


async def test_records_published_before_the_first_migrate_are_read_from_the_beginning(engine):
    async def get_event_versions():
        events = [event for value in await engine.read_records("events") for event in json.loads(value)]
        return len(events) == len(TIMESTAMPS) and [event["version"] for event in events]

    assert await wait_until(get_event_versions) == [1, 2, 3, 4, 5]
    async with clients.open_admin_client(engine.settings) as admin:
        assert len((await kafka_admin.describe_partitions(admin, engine.settings))["payments"]) == 4
        settings, _ = await kafka_admin.describe_topic_config(admin, engine.get_topic_name("payments"))
    assert settings["message.timestamp.type"] == "LogAppendTime"
    # The partition's last timestamp is older than its first, which must not look like a recreated topic.
    await restart_worker(engine.runs[0], "sequencer")
    assert "position reset" not in engine.read_log()


async def test_malformed_records_in_internal_topics_are_logged_and_skipped(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    async with AIOKafkaProducer(
        bootstrap_servers=engine.brokers, transactional_id=make_unique_id("tx")
    ) as producer:
        for topic in "events", "deliveries", "attempts":
            for partition in range(4):
                await engine.produce(topic, *MALFORMED_VALUES, partition=partition)
            async with producer.transaction():
                await producer.send(engine.get_topic_name(topic), b"and then a marker", partition=0)
    await restart_worker(engine.runs[0], "sender")  # which reads its journal
    for partition in range(4):
        await engine.produce("messages", tenant.build_message(), partition=partition)
    await tenant.wait_for_deliveries(endpoint, "delivered", 4)
    assert "a record that Tidings did not write" in engine.read_log()
    assert "crashed" not in engine.read_log()


@pytest.mark.slow
async def test_added_partitions_reuse_no_version_and_give_no_endpoint_two_owners(engine, receiver):
    await engine.start("sender", "sequencer", "fanout")
    tenant, mock_endpoint, payment_indexes = (
        await engine.create_tenant(),
        receiver.create_endpoint(),
        range(20),
    )
    endpoint = await tenant.create_payment_webhook(mock_endpoint)

    async def publish_version(version, partition):
        records = [
            tenant.build_payment(f"pay_{index}", TYPES[version % 2], data={"step": version})
            for index in payment_indexes
        ]
        await engine.produce("payments", *records, partition=partition)
        await tenant.wait_for_deliveries(endpoint, "delivered", version * len(payment_indexes))

    await publish_version(1, partition=0)
    async with clients.open_admin_client(engine.settings) as admin:
        await admin.create_partitions(
            {engine.get_topic_name(name): NewPartitions(7) for name in load_topics()}
        )

        async def have_all_leaders():
            partitions = await kafka_admin.describe_partitions(admin, engine.settings)
            return sum(partition["leader"] >= 0 for partition in partitions["payments"]) == 7

        await wait_until(have_all_leaders)
    await publish_version(2, partition=6)
    await restart_worker(engine.runs[0], "fanout")
    await publish_version(3, partition=5)
    await publish_version(4, partition=1)
    assert (
        len(mock_endpoint.requests)
        == len({request.id for request in mock_endpoint.requests})
        == 4 * len(payment_indexes)
    )
    assert all(request.json["version"] == request.json["data"]["step"] for request in mock_endpoint.requests)
