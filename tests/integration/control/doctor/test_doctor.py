"""`tidings doctor` detects each kind of misconfiguration, and reports its fix."""

import base64
import json
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewPartitions

from tests.support import fault_injection
from tests.support.waiting import wait_until
from tidings import settings
from tidings.control.doctor import endpoint, installation, rules
from tidings.control.installation.migrate import migrate_installation
from tidings.core import clock
from tidings.kafka import clients
from tidings.local.ports import find_free_port

OTHER_KEY = base64.b64encode(b"k" * 32).decode()


async def get_checks(engine, **overrides):
    checks = await installation.run_checks(
        settings.read_settings(engine.build_environ(**overrides)), ["operator"]
    )
    return {check.name: check for check in checks}


def get_failures(checks):
    return {name: check.fix for name, check in checks.items() if check.status == "fail"}


async def test_a_healthy_engine_has_only_the_replication_and_login_warnings(engine):
    async def get_statuses_if_caught_up():
        statuses = {
            check["name"]: check["status"] for check in (await engine.run_cli_json("doctor"))["checks"]
        }
        return statuses["stalled stages"] == "ok" and statuses

    statuses = await wait_until(get_statuses_if_caught_up)
    assert len(statuses) == 15
    assert {name for name, status in statuses.items() if status != "ok"} == {"login", "replication"}


@pytest.mark.parametrize(
    ("setting", "value", "check", "fix"),
    [
        ("min.insync.replicas", "2", "replication", "add replicas"),
        ("unclean.leader.election.enable", "true", "replication", "election.enable=false"),
        ("retention.ms", "3600000", "retention", "retention.ms=2592000000"),
        ("cleanup.policy", "compact", "retention", "tidings migrate"),
        ("max.message.bytes", "100000", "record size", "max.message.bytes=4194304"),
        ("message.timestamp.type", "CreateTime", "clocks", "tidings migrate"),
    ],
)
async def test_an_invalid_topic_config_fails_its_check(new_engine, setting, value, check, fix):
    engine = await new_engine(partitions=1)
    await fault_injection.configure_topic(engine, "events", {setting: value})
    checks = await get_checks(engine)
    assert get_failures(checks).keys() == {check}
    assert engine.get_topic_name("events") in checks[check].detail
    assert fix in checks[check].fix


async def test_a_missing_topic_fails_until_migrate_and_an_added_partition_warns(new_engine):
    engine = await new_engine(partitions=1)
    await fault_injection.delete_topic(engine, "audit")
    assert get_failures(await get_checks(engine)) == {"partitions": "Run `tidings migrate`."}
    await migrate_installation(engine.settings)
    assert not get_failures(await get_checks(engine))
    async with clients.open_admin_client(engine.settings) as admin:
        await admin.create_partitions({engine.get_topic_name("audit"): NewPartitions(2)})

    async def has_partition_warning():
        return (await get_checks(engine))["partitions"].status == "warn"

    await wait_until(has_partition_warning)


async def test_clock_skew_fails_the_clocks_check(new_engine):
    engine = await new_engine(partitions=1)
    clock_sql = (
        "create or replace function now_ms() returns bigint return extract(epoch from now()) * 1000 + {}"
    )
    await engine.db.execute(clock_sql.format(-60_000))
    check = (await get_checks(engine))["clocks"]
    assert (check.status, check.detail) == ("fail", "PostgreSQL's clock is 60 s behind this host's clock.")
    assert "NTP" in check.fix

    await engine.db.execute(clock_sql.format(0))
    await fault_injection.configure_topic(engine, "audit", {"message.timestamp.type": "CreateTime"})
    async with AIOKafkaProducer(bootstrap_servers=engine.brokers) as producer:
        await producer.send_and_wait(
            engine.get_topic_name("audit"), b"{}", timestamp_ms=clock.get_time_ms() + 600_000
        )
    await migrate_installation(engine.settings)

    async def has_future_record_finding():
        return "ahead of this host's clock" in (await get_checks(engine))["clocks"].detail

    await wait_until(has_future_record_finding)


async def test_a_stalled_stage_or_checkpoints_that_kafka_cannot_serve_fail(new_engine):
    engine = await new_engine(partitions=1)
    assert (await get_checks(engine))["stalled stages"].status == "warn"  # none has run yet
    await engine.db.execute("update checkpoints set watermark = now_ms() - 600000 * (stage = 'sender')::int")
    assert "tidings run sender" in get_failures(await get_checks(engine))["stalled stages"]
    await engine.produce("audit", {})
    await fault_injection.expire_records(engine, "audit")
    assert "tidings position reset sequencer" in get_failures(await get_checks(engine))["stalled stages"]

    cluster_id = await engine.db.fetchval("select kafka_cluster_id from installation")
    await engine.db.execute("update installation set kafka_cluster_id = 'other'")
    check = (await get_checks(engine))["cluster"]
    assert check.status == "fail"
    assert check.detail == f"Kafka's cluster id is {cluster_id}, but the stored offsets belong to other."
    assert "TIDINGS_KAFKA_BROKERS" in check.fix and "tidings move" in check.fix
    await engine.db.execute("update installation set kafka_cluster_id = $1, is_moving = true", cluster_id)
    assert "tidings move cancel" in get_failures(await get_checks(engine))["cluster"]


@pytest.mark.parametrize("key", [OTHER_KEY, None])
async def test_a_wrong_or_missing_master_key_fails(engine, key):
    assert get_failures(await get_checks(engine, master_key=key)).keys() == {"master key"}


async def test_doctor_passes_on_a_read_only_database_with_no_key_check(new_engine):
    engine = await new_engine(partitions=1)
    await engine.db.execute("update installation set key_check = null")
    await engine.db.execute(f"alter database {engine.prefix} set default_transaction_read_only = on")
    assert not get_failures(await get_checks(engine))


async def test_kafka_is_still_checked_without_a_migrated_database(new_engine):
    engine = await new_engine(partitions=1)
    assert (
        "TIDINGS_TOPIC_PREFIX" in get_failures(await get_checks(engine, topic_prefix="other"))["migrations"]
    )
    await engine.db.execute("drop schema public cascade; create schema public")
    checks = await get_checks(engine)
    assert get_failures(checks) == {"migrations": "Run `tidings migrate`."}
    assert (checks["retention"].status, checks["master key"].fix) == ("ok", "Fix `migrations` first.")
    checks = await get_checks(
        engine, database_url=f"postgresql://me:hidden@127.0.0.1:{find_free_port()}/none"
    )
    assert (get_failures(checks).keys(), checks["retention"].status) == ({"database"}, "ok")
    assert "hidden" not in repr(checks)


async def test_without_kafka_the_database_is_checked_and_the_exit_code_is_1(engine):
    result = await engine.run_cli("doctor", kafka_brokers=f"127.0.0.1:{find_free_port()}")
    assert (result.returncode, result.stderr) == (1, "")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[0].startswith("fail login Kafka does not answer at TIDINGS_KAFKA_BROKERS")
    assert {"warn retention Not checked.", "ok master key The master key decrypts every secret."} <= set(
        lines
    )


@pytest.mark.parametrize(
    ("leader", "replicas", "in_sync", "min_in_sync", "expected_statuses"),
    [
        (1, 3, 3, 2, []),
        (1, 3, 2, 2, ["warn"]),
        (1, 3, 3, 1, ["warn"]),
        (1, 1, 1, 1, ["warn"]),
        (1, 3, 1, 2, ["fail"]),
        (-1, 3, 2, 2, ["fail"]),
    ],
)
def test_replication_on_three_brokers(leader, replicas, in_sync, min_in_sync, expected_statuses):
    partition = {"leader": leader, "replicas": range(replicas), "isr": range(in_sync)}
    metadata = SimpleNamespace(
        broker_count=3,
        partitions={"events": [partition]},
        topic_configs={"events": {"min.insync.replicas": min_in_sync}},
    )
    assert [finding.status for finding in rules.check_replication(metadata, "t")] == expected_statuses


async def test_each_connection_step_to_an_endpoint_is_checked_without_a_request(
    engine, receiver, monkeypatch
):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint_id = (await tenant.create_message_endpoint(mock_endpoint))["id"]
    checks = (await engine.run_cli_json("doctor", "--endpoint", endpoint_id))["checks"]
    assert [(check["name"], check["status"]) for check in checks] == [
        (name, "ok") for name in ("dns", "address", "connection", "tls", "state")
    ]

    async def get_failure(**overrides):
        results = await endpoint.run_endpoint_checks(
            settings.read_settings(engine.build_environ(**overrides)), endpoint_id
        )
        [(name, fix)] = get_failures({check.name: check for check in results}).items()
        return f"{name}: {fix}"

    assert (await get_failure(ca_file=None)).startswith("tls: Serve a valid certificate")
    assert (await get_failure(egress_exempt=None)).startswith(
        "address: Point the host name at a public address"
    )
    closed_address = f"localhost:{find_free_port()}"
    await engine.db.execute(
        "update endpoints set url = $1 where id = $2", f"https://{closed_address}/", endpoint_id
    )
    assert (await get_failure(egress_exempt=closed_address)).startswith("connection: Start the receiver")

    async def resolve_nothing(resolver, name):
        return ()

    monkeypatch.setattr("tidings.egress.dns.SystemDnsLookup.__call__", resolve_nothing)
    assert (await get_failure()).startswith("dns: Correct the URL's host name")
    assert not mock_endpoint.requests


async def test_an_unknown_endpoint_exits_with_1(engine):
    result = await engine.run_cli("doctor", "--endpoint", "none", "--json")
    assert (result.returncode, result.stderr) == (1, "Error: No such endpoint.\n")


async def test_a_reachable_endpoint_with_an_unapproved_origin_is_a_warning(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(own_origin=True)
    result = await engine.run_cli(
        "doctor", "--endpoint", (await tenant.create_payment_webhook(mock_endpoint))["id"], "--json"
    )
    state = json.loads(result.stdout)["checks"][-1]
    assert (state["status"], state["detail"]) == ("warn", f"{mock_endpoint.origin} awaits approval.")
