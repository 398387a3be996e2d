"""Topic provisioning and `doctor` on brokers that restrict topic settings or lack newer API versions."""

import asyncio
import struct
from contextlib import asynccontextmanager, suppress

import pytest
from aiokafka.admin import NewTopic
from aiokafka.protocol import admin as admin_protocol

from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings import settings
from tidings.control.doctor import installation
from tidings.core.errors import ConfigurationError
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.topology import load_topics
from tidings.local.servers.kafka import Kafka

METADATA, API_VERSIONS, CREATE_TOPICS, DESCRIBE_CONFIGS, ALTER_CONFIGS = 3, 18, 19, 32, 33
MAX_METADATA_VERSION = 7


def rename_settings(frame, names):
    for name in names:
        frame = frame.replace(name.encode(), name.upper().encode())
    return frame


def omit_settings(response, version, names):
    response_class = getattr(admin_protocol, f"DescribeConfigsResponse_v{version}")
    decoded = response_class.decode(response[4:])
    decoded.resources = [
        (*fields, [entry for entry in entries if entry[0] not in names])
        for *fields, entries in decoded.resources
    ]
    return response[:4] + decoded.encode()


def cap_metadata_version(response):
    entries = [
        (key, min_version, min(max_version, MAX_METADATA_VERSION) if key == METADATA else max_version)
        for key, min_version, max_version in struct.iter_unpack(">hhh", response[10 : 10 + 6 * response[9]])
    ]
    return (
        response[:10]
        + b"".join(struct.pack(">hhh", *entry) for entry in entries)
        + response[10 + 6 * len(entries) :]
    )


@asynccontextmanager
async def run_proxy(broker_address, rejected_keys=(), omitted_keys=()):
    """Proxy a broker, without Metadata v8, rejecting `rejected_keys` and hiding `omitted_keys`."""
    host, port = broker_address.split(":")

    async def read_frame(reader):
        return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))

    async def relay(client_reader, client_writer):
        broker_reader, broker_writer = await asyncio.open_connection(host, int(port))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                request = await read_frame(client_reader)
                api_key, version = struct.unpack_from(">hh", request)
                if api_key == METADATA and version > MAX_METADATA_VERSION:
                    break
                if api_key in (CREATE_TOPICS, ALTER_CONFIGS):
                    request = rename_settings(request, rejected_keys)
                broker_writer.write(len(request).to_bytes(4) + request)
                response = (await read_frame(broker_reader)).replace(
                    host.encode() + int(port).to_bytes(4), host.encode() + proxy_port.to_bytes(4)
                )
                if api_key == API_VERSIONS:
                    response = cap_metadata_version(response)
                elif api_key == DESCRIBE_CONFIGS:
                    response = omit_settings(response, version, omitted_keys)
                client_writer.write(len(response).to_bytes(4) + response)
        broker_writer.close()
        client_writer.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        proxy_port = server.sockets[0].getsockname()[1]
        yield f"{host}:{proxy_port}"
        server.close_clients()


@pytest.fixture
async def load_settings(engine):
    """Returns settings with a new topic prefix, whose topics are deleted afterwards."""
    prefix = make_unique_id("variant")

    def load(**overrides):
        return settings.read_settings(engine.build_environ(topic_prefix=prefix, **overrides))

    yield load
    async with clients.open_admin_client(load()) as admin:
        await admin.delete_topics([f"{prefix}.{name}" for name in load_topics()])


async def create_topic(config, name, replica_count=1, topic_configs=None):
    async with clients.open_admin_client(config) as admin:
        topic = NewTopic(clients.get_topic_name(config, name), 1, replica_count, topic_configs=topic_configs)
        await admin.create_topics([topic])

        async def topic_exists():
            return name in await kafka_admin.describe_partitions(admin, config)

        await wait_until(topic_exists)


async def wait_for_setting(config, name, key, expected):
    async with clients.open_admin_client(config) as admin:

        async def is_in_effect():
            return (await kafka_admin.describe_topic_config(admin, clients.get_topic_name(config, name)))[0][
                key
            ] == expected

        await wait_until(is_in_effect, timeout=20)


@pytest.mark.parametrize(
    ("rejected_keys", "omitted_keys"),
    [
        (["min.insync.replicas"], []),
        ([], ["min.insync.replicas", "unclean.leader.election.enable", "segment.ms"]),
        ([], [*load_topics()["events"].config]),
    ],
    ids=["refused", "omitted", "all omitted"],
)
async def test_provisioning_start_up_and_doctor_work_on_a_restricted_broker(
    engine, load_settings, rejected_keys, omitted_keys
):
    await create_topic(load_settings(), "payments", topic_configs={"min.insync.replicas": "1"})
    async with run_proxy(engine.brokers, rejected_keys, omitted_keys) as address:
        config = load_settings(kafka_brokers=address)
        assert len(await kafka_admin.ensure_topics(config, 1)) == len(load_topics()) - 1
        for name in "payments", "events":
            await wait_for_setting(load_settings(), name, "message.timestamp.type", "LogAppendTime")
        assert await kafka_admin.ensure_topics(config, 1) == []
        await kafka_admin.require_topics(config, "sender")
        checks = {check.name: check.status for check in await installation.run_checks(config, ["operator"])}
    assert [checks[name] for name in ("ACLs", "retention", "record size", "partitions")] == ["ok"] * 4


async def test_the_error_names_a_required_topic_setting_that_the_broker_rejects(engine, load_settings):
    async with run_proxy(engine.brokers, rejected_keys=["message.timestamp.type"]) as address:
        with pytest.raises(ConfigurationError, match=r"(?i)message\.timestamp\.type"):
            await kafka_admin.ensure_topics(load_settings(kafka_brokers=address), 1)


@pytest.mark.slow
async def test_an_existing_topic_gets_min_insync_replicas_for_its_replica_count(engine, tmp_path):
    with Kafka(tmp_path, brokers=3) as kafka:
        config = settings.read_settings(engine.build_environ(kafka_brokers=kafka.bootstrap))
        await create_topic(config, "payments", 3)
        await create_topic(config, "audit", 3, {"min.insync.replicas": "3"})
        await create_topic(config, "messages", 1)
        await kafka_admin.ensure_topics(config, 4)
        for name, expected in {"events": "2", "payments": "2", "audit": "3", "messages": "1"}.items():
            await wait_for_setting(config, name, "min.insync.replicas", expected)

        async def is_replication_factor_reported():
            checks = {check.name: check for check in await installation.run_checks(config, ["operator"])}
            return "messages has a replication factor of 1" in checks["replication"].detail

        await wait_until(is_replication_factor_reported)
