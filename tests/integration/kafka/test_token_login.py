"""A broker that accepts only OAUTHBEARER, and closes a connection when its token expires."""

import asyncio
import json
import ssl
import time

import pytest
from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError, SaslAuthenticationFailed
from aiokafka.protocol.metadata import MetadataRequest

from tests.support import aws
from tests.support.engine import Engine
from tests.support.secured_broker import PASSWORD
from tests.support.smoke_test import run_smoke_test
from tests.support.tenants import make_unique_id
from tests.support.token_server import SCOPE, OAuthKafka, TokenServer
from tests.support.waiting import wait_until
from tidings.client import KafkaPublisher, Message, OAuthLogin, PublishError

pytestmark = pytest.mark.slow

TOKEN_LIFETIME_SECONDS = 12
LIFETIME_COUNT = 4


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with OAuthKafka(tmp_path_factory.mktemp("oauth")) as broker:
        yield broker


@pytest.fixture(scope="module")
async def token_server(kafka):
    async with TokenServer(kafka.ca, TOKEN_LIFETIME_SECONDS) as server:
        yield server


@pytest.fixture(scope="module")
async def oauth_engine(kafka, token_server, servers, receiver):
    login = token_server.get_settings(make_unique_id("client"))
    login["kafka_oauth_extensions"] = "logicalCluster=lkc-1,identityPoolId=pool-1"
    engine = Engine(
        (kafka.bootstrap, servers[1]), receiver, partitions=2, **kafka.get_client_settings("SECURE", **login)
    )
    await kafka.grant_acls((await engine.run_cli("topics", "--format", "acl")).stdout)
    async with engine:
        yield engine


def create_publisher(engine, **overrides):
    settings = engine.settings
    parameters = {
        "token_url": settings.kafka_oauth_token_url,
        "client_id": settings.kafka_username,
        "client_secret": settings.kafka_password,
        "scope": SCOPE,
        "ca_file": settings.kafka_ca_file,
    }
    return KafkaPublisher(
        settings.kafka_brokers,
        topic_prefix=engine.prefix,
        login=OAuthLogin(**parameters | overrides),
        ssl_context=ssl.create_default_context(cafile=settings.kafka_ca_file),
    )


async def test_the_broker_enforces_token_expiry(kafka):
    token = TokenServer(kafka.ca, lifetime_seconds=TOKEN_LIFETIME_SECONDS).issue_token("user")

    class StaticTokenProvider(AbstractTokenProvider):
        async def token(self):
            return token

    def open_connection():
        return create_conn(
            "127.0.0.1",
            kafka.controller.ports["SECURE"],
            security_protocol="SASL_SSL",
            ssl_context=ssl.create_default_context(cafile=kafka.ca.ca_file),
            sasl_mechanism="OAUTHBEARER",
            sasl_oauth_token_provider=StaticTokenProvider(),
        )

    async def is_closed_by_broker():
        try:
            await connection.send(MetadataRequest([]))
        except KafkaConnectionError:
            return True

    connection = await open_connection()
    assert not await is_closed_by_broker()
    await wait_until(is_closed_by_broker, interval=0.5)
    with pytest.raises(SaslAuthenticationFailed):
        await open_connection()


async def test_the_engine_delivers_across_token_lifetimes_and_a_token_server_outage(
    oauth_engine, token_server
):
    engine = oauth_engine
    await engine.start()
    tenant, mock_endpoint = await engine.create_tenant(), engine.receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint)
    log_offset, message_count = len(engine.read_log()), 0
    deadline = time.monotonic() + LIFETIME_COUNT * TOKEN_LIFETIME_SECONDS
    with create_publisher(engine) as publisher:
        while time.monotonic() < deadline:
            await engine.publish("messages", tenant.build_message())
            await asyncio.to_thread(publisher.publish, Message(project_id=tenant.project, type="a", data={}))
            message_count += 2
            await mock_endpoint.wait_for_requests(message_count)
    assert len(mock_endpoint.requests) == message_count
    await run_smoke_test(engine)
    lines = map(json.loads, engine.read_log()[log_offset:].splitlines())
    assert [line for line in lines if line["level"] != "info"] == []
    statuses = {check["name"]: check["status"] for check in (await engine.run_cli_json("doctor"))["checks"]}
    assert (statuses["login"], statuses["ACLs"]) == ("ok", "ok")

    token_server.response = {"status": 503}
    try:
        expired_error = "KafkaConnectionError: The token server at TIDINGS_KAFKA_OAUTH_TOKEN_URL responded"
        await wait_until(lambda: expired_error in engine.read_log())
        await engine.produce("messages", tenant.build_message(type="during.outage"))
    finally:
        token_server.response = None
    await wait_until(lambda: any(b"during.outage" in request.body for request in mock_endpoint.requests))
    await engine.stop()
    log = engine.read_log()
    assert not any(secret in log for secret in (PASSWORD, "private-path", *token_server.tokens))


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        (
            {"kafka_password": "wrong"},
            "The token server at TIDINGS_KAFKA_OAUTH_TOKEN_URL responded with status 401 (invalid_client)."
            " Check TIDINGS_KAFKA_USERNAME, TIDINGS_KAFKA_PASSWORD and TIDINGS_KAFKA_OAUTH_SCOPE.",
        ),
        (
            {"kafka_oauth_scope": "other"},
            "Kafka refuses the token from TIDINGS_KAFKA_OAUTH_TOKEN_URL. Check TIDINGS_KAFKA_OAUTH_SCOPE and"
            " TIDINGS_KAFKA_OAUTH_EXTENSIONS, and the issuer and audience that the broker expects.",
        ),
    ],
)
async def test_a_refused_login_stops_start_up_with_one_line(oauth_engine, overrides, expected_error):
    result = await oauth_engine.run_cli("run", "fanout", **overrides)
    assert (result.returncode, result.stderr) == (1, f"Error: {expected_error}\n")


async def test_a_refused_msk_token_names_the_region_and_the_permission(oauth_engine, monkeypatch):
    """Apache Kafka cannot verify a presigned URL, so it refuses the token."""
    monkeypatch.setattr(oauth_engine, "environ", aws.replace_aws_variables(oauth_engine.environ))
    overrides = dict.fromkeys(
        [
            "kafka_username",
            "kafka_password",
            *(f"kafka_oauth_{name}" for name in ("token_url", "scope", "extensions")),
        ]
    )
    result = await oauth_engine.run_cli("migrate", kafka_sasl_mechanism="AWS_MSK_IAM", **overrides)
    assert (result.returncode, result.stderr) == (
        1,
        f"Error: Kafka refuses the AWS credentials of AWS_MSK_IAM. Check AWS_REGION ({aws.REGION}),"
        " and that the IAM policy allows kafka-cluster:Connect.\n",
    )


@pytest.mark.parametrize("parameter", ["client_secret", "scope"])
async def test_the_publisher_names_the_parameter_of_a_refused_login(oauth_engine, parameter):
    with (
        create_publisher(oauth_engine, **{parameter: "wrong"}) as publisher,
        pytest.raises(PublishError, match=f"^UNAUTHENTICATED: .*`{parameter}`"),
    ):
        await asyncio.to_thread(publisher.publish, Message(project_id="p", type="a", data={}))
