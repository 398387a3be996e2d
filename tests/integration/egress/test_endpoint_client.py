"""OAuth tokens and client certificates, against mock servers."""

import asyncio
import json
import re
import ssl
from base64 import b64encode

import pytest
import trustme

from tests.support.mock_network import (
    HOST_NAME,
    LONG_TIMEOUT_SECONDS,
    OK_RESPONSE,
    SHORT_TIMEOUT_SECONDS,
    never_respond,
    respond_and_close,
    respond_with,
    wait_for_condition,
    with_mock_network,
)
from tests.support.receiver_auth import (
    CLIENT_SECRET,
    create_mutual_tls_context,
    get_ca_pem,
    issue_client_certificate,
)
from tidings.core.receiver_auth import OAuth2Auth, TlsSettings
from tidings.egress import oauth
from tidings.egress.endpoint_client import EndpointClient


def build_response(status, members):
    body = json.dumps(members).encode()
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


def issue_tokens(is_accepted=lambda request: True, **members):
    """Return a handler whose token is `token-<n>` for the server's nth request."""

    async def handler(peer):
        if is_accepted(await peer.read()):
            token = {"access_token": f"token-{len(peer.server.requests)}", "token_type": "bearer"}
            await peer.write(build_response(200, token | members))
        else:
            await peer.write(build_response(401, {"error": "invalid_client"}))
        await never_respond()

    return handler


def reject_tokens(rejected_tokens):
    async def handler(peer):
        while True:
            is_rejected = get_token(await peer.read()) in rejected_tokens
            await peer.write(build_response(401, {}) if is_rejected else OK_RESPONSE)

    return handler


def get_token(request):
    return re.search(rb"Authorization: Bearer (\S+)", request)[1].decode()


def bind_post(client, server, auth=None, tls=None):
    """Return a function that posts to `server` as one endpoint."""
    endpoint_client = EndpointClient(client, auth, tls and TlsSettings(**tls))

    async def post(timeout=LONG_TIMEOUT_SECONDS):
        reservation = await client.pool.reserve(endpoint_client.get_pool_key(server.get_url("")))
        try:
            return await endpoint_client.post(server.get_url(), {}, b"{}", timeout, reservation)
        finally:
            client.pool.release(reservation)

    return post


async def start_oauth_servers(network, token_handler, receiver_handler=None, **members):
    token_server = await network.start_server(token_handler)
    receiver = await network.start_server(receiver_handler)
    auth = OAuth2Auth(token_server.get_url("/token?key=s3cr3t"), "my:app", CLIENT_SECRET, **members)
    return (
        token_server,
        receiver,
        bind_post(await network.create_client(token_server, receiver), receiver, auth),
    )


@with_mock_network
async def test_concurrent_requests_share_one_token_and_one_replacement(network):
    rejected_tokens = set()
    token_server, receiver, post = await start_oauth_servers(
        network, issue_tokens(), reject_tokens(rejected_tokens), scope="a b", audience="api"
    )
    for expected_count in 1, 2:
        assert {result.status for result in await asyncio.gather(*(post() for _ in range(10)))} == {200}
        assert len(token_server.requests) == expected_count
        rejected_tokens.add("token-1")
    assert [get_token(request) for request in receiver.requests].count("token-2") == 10
    assert token_server.requests[0].endswith(b"\r\n\r\ngrant_type=client_credentials&scope=a+b&audience=api")
    assert b64encode(b"my%3Aapp:client%20secret%2F%2B9f27c1") in token_server.requests[0]


@with_mock_network
async def test_a_receiver_that_rejects_every_token_causes_one_more_fetch(network):
    token_server, receiver, post = await start_oauth_servers(
        network, issue_tokens(), respond_with(build_response(401, {}))
    )
    assert (await post()).status == 401
    assert (len(token_server.requests), len(receiver.requests)) == (2, 2)


@with_mock_network
async def test_the_repeat_after_a_401_does_not_reuse_a_connection_that_is_closing(network):
    async def respond_once(peer):
        is_rejected = get_token(await peer.read()) == "token-1"
        rejection = b"HTTP/1.1 401 X\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
        await peer.write(rejection if is_rejected else OK_RESPONSE)
        await never_respond()

    _, receiver, post = await start_oauth_servers(network, issue_tokens(), respond_once)
    assert ((await post()).status, receiver.connection_count) == (200, 2)


@with_mock_network
async def test_a_token_is_renewed_once_for_each_lifetime(network):
    token_server, receiver, post = await start_oauth_servers(network, issue_tokens(expires_in="2"))
    async with asyncio.timeout(LONG_TIMEOUT_SECONDS):
        while not receiver.requests or get_token(receiver.requests[-1]) == "token-1":
            assert (await post()).status == 200
    assert len(token_server.requests) == 2


@with_mock_network
async def test_a_valid_token_is_used_while_its_renewal_hangs(network):
    async def handler(peer):
        await (never_respond if peer.server.requests else issue_tokens())(peer)

    token_server = await network.start_server(handler)
    auth = OAuth2Auth(token_server.get_url(), "app", CLIENT_SECRET)
    source = oauth.TokenSource(await network.create_client(token_server), auth, None)
    token = await source.get_token(oauth.monotonic() + LONG_TIMEOUT_SECONDS)
    source._token = due_token = token._replace(renew_at=0)
    assert await source.get_token(0) is due_token
    await wait_for_condition(lambda: token_server.connection_count == 2)
    assert await source.get_token(0) is due_token


@with_mock_network
async def test_client_credentials_move_to_the_body_if_the_server_rejects_the_header(network):
    token_server, _, post = await start_oauth_servers(
        network, issue_tokens(lambda request: b"&client_secret=" in request), reject_tokens({"token-2"})
    )
    assert (await post()).status == 200
    assert [b"Authorization" in request for request in token_server.requests] == [True, False, False]


@with_mock_network
async def test_a_large_token_response_may_end_with_the_connection(network):
    body = json.dumps({"id_token": "x" * 30_000, "access_token": "token-1"}).encode()
    _, receiver, post = await start_oauth_servers(
        network, respond_and_close(b"HTTP/1.0 200 OK\r\n\r\n" + body)
    )
    assert (await post()).status == 200
    assert get_token(receiver.requests[0]) == "token-1"


@pytest.mark.parametrize(
    ("status", "members", "expected"),
    [
        (401, {"error": "invalid_client"}, "responded with status 401 (invalid_client)."),
        (500, {"error": CLIENT_SECRET}, "responded with status 500."),
        (302, [], "responded with status 302."),
        (200, {"access_token": "a\r\nX-Injected: 1"}, "responded with no valid `access_token`."),
        (
            200,
            {"access_token": "a", "token_type": "mac"},
            "responded with a `token_type` other than `Bearer`.",
        ),
    ],
)
@with_mock_network
async def test_a_failing_token_server_is_named_and_nothing_is_sent(network, status, members, expected):
    token_server, receiver, post = await start_oauth_servers(
        network, respond_with(build_response(status, members))
    )
    result = await post()
    assert (result.status, result.failure, receiver.connection_count) == (None, "error", 0)
    assert result.error == f"The OAuth token server {HOST_NAME}:{token_server.port} {expected}"


@with_mock_network
async def test_the_endpoint_timeout_covers_a_token_server_that_hangs(network):
    token_server, _, post = await start_oauth_servers(network, never_respond)
    result = await post(SHORT_TIMEOUT_SECONDS)
    assert result.failure == "timeout"
    assert result.error == f"The OAuth token server {HOST_NAME}:{token_server.port} did not respond in time."


@with_mock_network
async def test_a_token_server_on_a_private_address_is_not_contacted(network):
    token_server, receiver = await network.start_server(issue_tokens()), await network.start_server()
    auth = OAuth2Auth(token_server.get_url(), "app", CLIENT_SECRET)
    result = await bind_post(await network.create_client(receiver), receiver, auth)()
    assert (result.failure, token_server.connection_count) == ("private_address", 0)


@with_mock_network
async def test_a_certificate_and_a_ca_serve_only_their_own_endpoint(network):
    ca, peer_names = trustme.CA(), []

    async def handler(peer):
        while await peer.read():
            certificate = peer.writer.get_extra_info("peercert")
            peer_names.append(certificate and certificate["subjectAltName"][0][1])
            await peer.write(OK_RESPONSE)

    server = await network.start_server(
        handler, tls=create_mutual_tls_context(ca, ca, HOST_NAME, ssl.CERT_OPTIONAL)
    )
    client, trust = await network.create_client(server), {"ca": get_ca_pem(ca)}
    posts = [
        bind_post(client, server, tls=trust | issue_client_certificate(ca, "a.test")),
        bind_post(client, server, tls=trust | issue_client_certificate(ca.create_child_ca(), "b.test")),
        bind_post(client, server, tls=trust),
    ]
    for should_reconnect in False, True, False:  # new connections, reused connections, resumed sessions
        assert [(await post()).status for post in posts] == [200] * 3
        for tls in None, issue_client_certificate(ca):
            assert "is not trusted" in (await bind_post(client, server, tls=tls)()).error
        if should_reconnect:
            assert server.connection_count == 3
            client.pool.close()
    assert peer_names == ["a.test", "b.test", None] * 3


@with_mock_network
async def test_the_token_request_presents_the_certificate_and_other_cas_stay_trusted(network):
    ca = trustme.CA()
    token_server = await network.start_server(
        issue_tokens(), tls=create_mutual_tls_context(ca, ca, HOST_NAME)
    )
    receiver = await network.start_server()  # its certificate is from TIDINGS_CA_FILE
    client = await network.create_client(token_server, receiver)
    auth, trust = OAuth2Auth(token_server.get_url(), "app", CLIENT_SECRET), {"ca": get_ca_pem(ca)}
    assert (await bind_post(client, receiver, auth, trust | issue_client_certificate(ca))()).status == 200
    assert "client certificate" in (await bind_post(client, receiver, auth, trust)()).error
