"""The token providers, with a real token server and with fake AWS credentials. No broker is involved."""

import asyncio
import base64
import hashlib
import hmac
import subprocess
import sys
import time
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest
from aiokafka.conn import OAuthAuthenticator
from aiokafka.errors import KafkaConnectionError

from tests.support import aws
from tests.support.secured_broker import PASSWORD
from tests.support.token_server import TokenServer
from tests.support.waiting import wait_until
from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.core.kafka_login import MskIamLogin
from tidings.kafka.authentication import get_token_provider
from tidings.kafka.tokens import create_token_provider
from tidings.kafka.tokens import provider as provider_module
from tidings.local.certificates import LocalCA
from tidings.local.ports import find_free_port
from tidings.settings import read_settings


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return LocalCA(tmp_path_factory.mktemp("ca"))


@pytest.fixture
async def server(ca):
    async with TokenServer(ca) as server:
        yield server


@pytest.fixture
def advance_clock(monkeypatch):
    """Returns a function that sets how many seconds the provider's clock is ahead of the real one."""
    return lambda seconds: monkeypatch.setattr(
        provider_module, "monotonic", lambda: time.monotonic() + seconds
    )


def create_provider(**values):
    values |= {
        "kafka_brokers": "127.0.0.1:9093",
        "database_url": "postgresql://127.0.0.1/tidings",
        "kafka_security_protocol": "SASL_SSL",
    }
    get_token_provider.cache_clear()
    return get_token_provider(
        read_settings({f"TIDINGS_{name.upper()}": str(value) for name, value in values.items() if value})
    )


def create_oauth_provider(server, **overrides):
    return create_provider(
        **server.get_settings("client:1") | {"kafka_ca_file": server.ca.ca_file} | overrides
    )


async def get_fetch_error(provider):
    with pytest.raises(KafkaConnectionError) as raised:
        await provider.token()
    assert str(raised.value.__cause__) in str(raised.value)
    return raised.value.__cause__


async def test_concurrent_connections_in_several_event_loops_share_one_fetch(server):
    provider = create_oauth_provider(server)
    other_loops = [asyncio.to_thread(asyncio.run, provider.token()) for _ in range(3)]
    tokens = await asyncio.gather(*other_loops, *(provider.token() for _ in range(20)))
    assert (set(tokens), server.request_count) == (set(server.tokens), 1)


async def test_the_initial_response_has_the_token_and_the_extensions(server):
    provider = create_oauth_provider(server, kafka_oauth_extensions="logicalCluster=lkc-1, pools=a,b")
    message, _ = await OAuthAuthenticator(sasl_oauth_token_provider=provider).step(None)
    assert message.decode().split("\x01") == [
        *("n,,", f"auth=Bearer {server.tokens[0]}", "logicalCluster=lkc-1", "pools=a,b", "", "")
    ]


async def test_the_credentials_move_to_the_body_if_the_server_refuses_basic_authentication(
    server, advance_clock
):
    server.accepts_basic_auth = False
    provider = create_oauth_provider(server)
    assert (await provider.token(), server.request_count) == (server.tokens[0], 2)
    server.lifetime_seconds = 600
    advance_clock(61)
    assert (await provider.token(), server.request_count) == (server.tokens[1], 3)


async def test_the_cached_token_is_used_during_an_outage_until_it_expires(server, advance_clock, caplog):
    provider = create_oauth_provider(server)
    token = await provider.token()
    server.response = {"status": 503}
    advance_clock(46)
    assert await provider.token() == token
    await wait_until(lambda: "TIDINGS_KAFKA_OAUTH_TOKEN_URL responded with status 503" in caplog.text)
    advance_clock(60)
    assert isinstance(await get_fetch_error(provider), UnavailableError)
    server.response, server.lifetime_seconds = None, 600
    advance_clock(62)
    assert await provider.token() == server.tokens[1]


async def test_failed_fetches_are_rate_limited(server, monkeypatch):
    monkeypatch.setattr(provider_module, "FETCH_BACKOFF_SECONDS", 60)
    server.response = {"status": 503}
    provider = create_oauth_provider(server)
    for _ in range(5):
        assert "status 503" in str(await get_fetch_error(provider))
    assert server.request_count == 1


async def test_a_stalled_server_delays_only_a_connection_with_no_valid_token(
    server, advance_clock, monkeypatch
):
    provider = create_oauth_provider(server)
    token = await provider.token()
    monkeypatch.setattr(provider_module, "FETCH_TIMEOUT_SECONDS", 0.05)
    server.can_respond.clear()
    advance_clock(46)
    assert await provider.token() == token
    advance_clock(60)
    assert "TIDINGS_KAFKA_OAUTH_TOKEN_URL did not respond in time" in str(await get_fetch_error(provider))


async def test_a_token_that_a_broker_refused_is_replaced(server, advance_clock):
    provider = create_oauth_provider(server)
    refused_token = await provider.token()
    provider.record_refusal()
    advance_clock(2)

    async def has_new_token():
        return await provider.token() != refused_token

    await wait_until(has_new_token, timeout=10)


@pytest.mark.parametrize(
    ("overrides", "response", "error_type", "expected_text"),
    [
        (
            {"kafka_password": "wrong-secret"},
            None,
            ConfigurationError,
            "(invalid_client). Check TIDINGS_KAFKA_USER",
        ),
        ({"kafka_ca_file": None}, None, ConfigurationError, "Add its CA to TIDINGS_KAFKA_CA_FILE"),
        ({}, {"status": 400, "text": '{"error": "invalid_scope"}'}, ConfigurationError, "OAUTH_SCOPE"),
        ({}, {"status": 429}, UnavailableError, "status 429"),
        ({}, {"status": 307, "headers": {"Location": "/other"}}, UnavailableError, "status 307"),
        ({}, {"text": f"<html>{PASSWORD}"}, UnavailableError, "no valid `access_token`"),
        ({}, {"text": '{"access_token": "a\\u0001b=c"}'}, UnavailableError, "no valid `access_token`"),
    ],
)
async def test_a_failed_fetch_names_its_setting_and_no_secret(
    server, overrides, response, error_type, expected_text
):
    server.response = response
    error = await get_fetch_error(create_oauth_provider(server, **overrides))
    assert type(error) is error_type
    assert "TIDINGS_KAFKA_OAUTH_TOKEN_URL" in str(error) and expected_text in str(error)
    assert not any(secret in str(error) for secret in (PASSWORD, "wrong-secret", "private-path"))


async def test_an_unreachable_token_server_names_its_setting(server):
    provider = create_oauth_provider(server, kafka_oauth_token_url=f"http://127.0.0.1:{find_free_port()}/")
    assert "TIDINGS_KAFKA_OAUTH_TOKEN_URL is unreachable" in str(await get_fetch_error(provider))


def decode_msk_token(token):
    url = urlsplit(base64.urlsafe_b64decode(token + "==").decode())
    return url.hostname, dict(parse_qsl(url.query))


def compute_signature(host, parameters):
    """Computes the Signature Version 4 of a presigned GET, independently of the AWS SDK."""
    query = urlencode(sorted(parameters.items()), quote_via=quote)
    request = f"GET\n/\n{query}\nhost:{host}\n\nhost\n{hashlib.sha256().hexdigest()}"
    scope = parameters["X-Amz-Credential"].partition("/")[2]
    digest = hashlib.sha256(request.encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{parameters['X-Amz-Date']}\n{scope}\n{digest}"
    key = f"AWS4{aws.SECRET_ACCESS_KEY}".encode()
    for part in *scope.split("/"), text:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


async def test_an_msk_token_is_a_presigned_url_and_is_renewed_with_rotated_credentials(
    monkeypatch, advance_clock
):
    aws.set_offline_aws_environ(monkeypatch)
    provider = create_provider(kafka_sasl_mechanism="AWS_MSK_IAM")
    assert provider.get_client_options()["sasl_mechanism"] == "OAUTHBEARER"
    host, parameters = decode_msk_token(token := await provider.token())
    assert host == f"kafka.{aws.REGION}.amazonaws.com"
    assert parameters["Action"] == "kafka-cluster:Connect"
    assert parameters["X-Amz-Security-Token"] == aws.SESSION_TOKEN
    assert parameters["X-Amz-Credential"].endswith(f"/{aws.REGION}/kafka-cluster/aws4_request")
    del parameters["User-Agent"]  # not signed
    assert parameters.pop("X-Amz-Signature") == compute_signature(host, parameters)

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAROTATEDROTATED00")
    assert await provider.token() == token
    advance_clock(300)

    async def get_access_key_id():
        return decode_msk_token(await provider.token())[1]["X-Amz-Credential"].partition("/")[0]

    async def is_renewed():
        return await get_access_key_id() == "AKIAROTATEDROTATED00"

    await wait_until(is_renewed, timeout=10)


async def test_the_msk_region_and_credentials_are_required(monkeypatch):
    aws.set_offline_aws_environ(monkeypatch)
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(ConfigurationError, match="region in AWS_REGION"):
        create_provider(kafka_sasl_mechanism="AWS_MSK_IAM")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-2")
    for login, region in (MskIamLogin(), "us-east-2"), (MskIamLogin(region="ap-south-1"), "ap-south-1"):
        assert region in decode_msk_token(await create_token_provider(login).token())[0]
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "PartialCredentialsError" in str(await get_fetch_error(create_token_provider(MskIamLogin())))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "found no AWS credentials" in str(await get_fetch_error(create_token_provider(MskIamLogin())))


def test_the_aws_sdk_is_imported_lazily_and_its_absence_names_the_extra(monkeypatch):
    aws.set_offline_aws_environ(monkeypatch)
    program = """
import sys, tidings.kafka.clients
from tidings.client import KafkaPublisher, MskIamLogin
assert "botocore" not in sys.modules
sys.modules["aws_msk_iam_sasl_signer"] = None
KafkaPublisher("127.0.0.1:9098", login=MskIamLogin())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ConfigurationError: AWS_MSK_IAM needs the `msk` extra" in result.stderr
