"""Every role logs in to a broker that grants only what `tidings topics --format acl` prints."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from tests.support.engine import Engine
from tests.support.secured_broker import PASSWORD, PLAIN_USER, SecuredKafka, create_client_certificate
from tests.support.smoke_test import run_smoke_test
from tests.support.tenants import make_unique_id
from tidings import settings
from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.kafka import acls as kafka_acls
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.acls import get_required_acls
from tidings.local.certificates import LocalCA
from tidings.supervisor import ROLES

slow = pytest.mark.slow

OPERATOR_COMMANDS = [
    "doctor --role operator",
    "position reset fanout --yes",
    "publish payments -",
    "rebuild --yes",
    "erase --project {project} --yes",
]


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with SecuredKafka(tmp_path_factory.mktemp("secured")) as broker:
        yield broker


@pytest.fixture(scope="module")
def start_engine(kafka, servers, receiver):
    @asynccontextmanager
    async def start_with_login(login, *options):
        """Start an engine with `login`, granting the ACLs that `tidings topics` prints with `options`."""
        engine = Engine((kafka.bootstrap, servers[1]), receiver, partitions=2, **login)
        await kafka.grant_acls((await engine.run_cli("topics", "--format", "acl", *options)).stdout)
        async with engine:
            yield engine

    return start_with_login


@pytest.fixture(scope="module")
async def scram_engine(kafka, start_engine):
    async with start_engine(await kafka.create_login(make_unique_id("user"))) as engine:
        yield engine


async def test_the_engine_delivers_with_scram_over_tls(scram_engine):
    await scram_engine.start()
    await run_smoke_test(scram_engine)
    statuses = {
        check["name"]: check["status"] for check in (await scram_engine.run_cli_json("doctor"))["checks"]
    }
    assert (statuses["login"], statuses["ACLs"]) == ("ok", "ok")
    await scram_engine.stop()
    assert PASSWORD not in scram_engine.read_log()


async def test_a_wrong_password_stops_start_up_with_one_line(scram_engine):
    result = await scram_engine.run_cli("run", "fanout", kafka_password="wrong")
    line = "Error: Kafka refuses TIDINGS_KAFKA_USERNAME and TIDINGS_KAFKA_PASSWORD.\n"
    assert (result.returncode, result.stderr) == (1, line)


@pytest.mark.parametrize(
    ("listener", "changes", "error_type", "setting_name"),
    [
        ("SECURE", {"kafka_password": "wrong"}, ConfigurationError, "PASSWORD"),
        ("SECURE", {"kafka_ca_file": None}, ConfigurationError, "CA_FILE"),
        ("CLEAR", {}, ConfigurationError, "SASL_MECHANISM"),
        ("TLS", {"kafka_security_protocol": "SASL_SSL"}, ConfigurationError, "SECURITY_PROTOCOL"),
        ("CLEAR", {"kafka_security_protocol": "SASL_SSL"}, UnavailableError, "SECURITY_PROTOCOL"),
        (
            "SECURE",
            {"kafka_security_protocol": "SASL_PLAINTEXT", "kafka_ca_file": None},
            UnavailableError,
            "PROTOCOL",
        ),
        (
            "SECURE",
            {"kafka_security_protocol": "SSL", "anonymous": True},
            UnavailableError,
            "SECURITY_PROTOCOL",
        ),
        ("MUTUAL", {"anonymous": True}, (ConfigurationError, UnavailableError), "CERT_FILE"),
        (
            "MUTUAL",
            {"anonymous": True, "untrusted_certificate": True},
            (ConfigurationError, UnavailableError),
            "CERT_FILE",
        ),
    ],
)
async def test_a_refused_connection_names_its_setting(
    kafka, scram_engine, tmp_path, listener, changes, error_type, setting_name
):
    overrides = {"kafka_ca_file": None} | kafka.get_client_settings(listener) | changes
    if overrides.pop("anonymous", False):
        overrides |= {"kafka_username": None, "kafka_password": None}
    if overrides.pop("untrusted_certificate", False):
        overrides |= create_client_certificate(LocalCA(tmp_path), "CN=untrusted")
    with pytest.raises(error_type, match=f"TIDINGS_KAFKA_[A-Z_]*{setting_name}"):
        await kafka_admin.require_topics(settings.read_settings(scram_engine.build_environ(**overrides)))


async def test_a_missing_acl_stops_start_up_and_fails_the_doctor(kafka, scram_engine):
    login = await kafka.create_login(user := make_unique_id("user"))
    assert "TIDINGS_KAFKA_USERNAME" in (await scram_engine.run_cli("migrate", **login)).stderr
    script = (await scram_engine.run_cli("topics", "--format", "acl", **login)).stdout
    lines = [
        line.replace("--operation Write", "") if ".attempts" in line else line for line in script.splitlines()
    ]
    await kafka.grant_acls(
        "\n".join(line for line in lines if f"--group {scram_engine.prefix}.fanout" not in line)
    )
    sender, doctor = await asyncio.gather(
        scram_engine.run_cli("run", "sender", **login),
        scram_engine.run_cli("doctor", "--json", "--role", "fanout", **login),
    )
    assert (sender.returncode, sender.stderr) == (
        1,
        f"Error: TIDINGS_KAFKA_USERNAME ({user}) lacks Write on topic "
        f"{scram_engine.get_topic_name('attempts')}."
        " Grant the ACLs that `tidings topics --format acl` lists.\n",
    )
    [check] = [check for check in json.loads(doctor.stdout)["checks"] if check["name"] == "ACLs"]
    assert (check["status"], doctor.returncode) == ("fail", 1)
    assert f"Read on group {scram_engine.prefix}.fanout" in check["detail"]
    assert "tidings topics --format acl" in check["fix"]


@slow
async def test_each_role_works_as_a_user_with_only_its_own_acls(kafka, start_engine):
    async with start_engine(
        await kafka.create_login(make_unique_id("migrate")), "--role", "migrate"
    ) as engine:
        logins = {role: await kafka.create_login(make_unique_id(role)) for role in (*ROLES, "operator")}
        for role, login in logins.items():
            await kafka.grant_acls(
                (await engine.run_cli("topics", "--format", "acl", "--role", role, **login)).stdout
            )
        for run in [engine.spawn(role, **logins[role]) for role in ROLES]:
            await run.wait_until_ready()
        tenant = await run_smoke_test(engine)
        erasure = {"project": tenant.project, "payment": "pay_1", "yes": True}
        assert (await engine.operator.post("/admin/v1/erasures", erasure))["events"] == 1
        record = json.dumps(tenant.build_payment("pay_2")).encode()
        for command in OPERATOR_COMMANDS:
            arguments = command.format(project=tenant.project).split()
            result = await engine.run_cli(*arguments, stdin=record, **logins["operator"])
            assert result.returncode == 0, (command, result.stdout, result.stderr)
        assert "restarting" not in engine.read_log()
        assert "Authorization" not in engine.read_log()


@slow
async def test_a_growth_needs_only_the_acls_of_migrate(kafka, start_engine):
    async with start_engine(
        await kafka.create_login(make_unique_id("migrate")), "--role", "migrate"
    ) as engine:
        async with clients.open_producer(engine.settings) as producer:
            record = b'{"projectId": "prj", "paymentId": "pay_1", "type": "payment.created"}'
            for partition in 0, 1:  # one copy is forwarded
                for value in record, b"not JSON":
                    await producer.send_and_wait(
                        engine.get_topic_name("payments"), value, partition=partition
                    )
        assert (await engine.run_cli_json("migrate", partitions=3))["partitions"] == 3
        assert await engine.db.fetchval("select count(*) from events where subject = 'pay_1'") == 1


@slow
@pytest.mark.parametrize("method", ["TLS", "mutual TLS", "PLAIN over TLS", "SCRAM-SHA-256 without TLS"])
async def test_the_engine_delivers_with_each_other_authentication_method(kafka, start_engine, method):
    options = ()
    match method:
        case "TLS":
            login = kafka.get_client_settings("TLS")
        case "mutual TLS":
            login = kafka.get_client_settings("MUTUAL", **create_client_certificate(kafka.ca, "CN=tidings"))
            options = "--user", "CN=tidings"
        case "PLAIN over TLS":
            login = await kafka.create_login(PLAIN_USER, mechanism="PLAIN")
        case _:
            login = await kafka.create_login(make_unique_id("user"), "CLEAR", "SCRAM-SHA-256")
    async with start_engine(login, *options) as engine:
        await engine.start()
        await run_smoke_test(engine)


async def test_each_denied_operation_is_detected_and_the_probes_change_nothing(kafka, scram_engine):
    login = await kafka.create_login(make_unique_id("user"))
    config = settings.read_settings(scram_engine.build_environ(**login))
    required = get_required_acls(scram_engine.prefix, [*ROLES, "operator", "migrate"])

    async def get_state():
        async with clients.open_admin_client(scram_engine.settings) as admin:
            partitions = await kafka_admin.describe_partitions(admin, scram_engine.settings)
            _, overrides = await kafka_admin.describe_topic_config(
                admin, scram_engine.get_topic_name("events")
            )
        events = sorted(await scram_engine.read_records("events"))  # partitions are fetched in any order
        return {name: len(partitions[name]) for name in partitions}, overrides, events

    state = await get_state()
    async with clients.open_admin_client(config) as admin:
        assert await kafka_acls.find_missing_acls(admin, required) == required
        await kafka.grant_acls((await scram_engine.run_cli("topics", "--format", "acl", **login)).stdout)
        assert await kafka_acls.find_missing_acls(admin, required) == []
    assert await get_state() == state
