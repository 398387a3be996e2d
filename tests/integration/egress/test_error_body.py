"""Reading the body of a response that is not a 2xx."""

import gzip

import pytest

from tests.support.mock_network import (
    LONG_TIMEOUT_SECONDS,
    respond_and_close,
    respond_with,
    with_mock_network,
)
from tidings.core.signing import Credentials, generate_secret
from tidings.egress import ip_policy
from tidings.egress.redaction import Redactor

STATUS_LINE = b"HTTP/1.1 422 Invalid\r\n"
COMPRESSED = gzip.compress(b"text")


async def post(client, server, body=b"{}"):
    url = server.get_url("/secret-path")
    redactor = Redactor(Credentials(generate_secret(), url=url))
    return await client.post(url, {}, body, LONG_TIMEOUT_SECONDS, redactor=redactor)


@pytest.mark.parametrize("request_bytes", [2, 100_000])
@pytest.mark.parametrize(
    ("respond", "response", "expected"),
    [
        (
            respond_with,
            b"Transfer-Encoding: chunked\r\n\r\n6\r\nno /se\r\n9\r\ncret-path\r\n0\r\n\r\n",
            "no [redacted]",
        ),
        (respond_and_close, b"\r\nends with the connection", "ends with the connection"),
        (respond_and_close, b"Content-Length: 99\r\n\r\ncut off: /secr", "cut off: [redacted]"),
        (respond_with, b"Content-Length: 99\r\n\r\nstalled: /secr", "stalled: [redacted]"),
        (respond_with, b"Content-Length: 200000\r\n\r\n" + b"." * 200_000, "." * 1024),
        (respond_with, b"Content-Length: 0\r\n\r\n", None),
        (
            respond_with,
            b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(COMPRESSED), COMPRESSED),
            None,
        ),
    ],
    ids=["chunked", "until-close", "truncated", "stalled", "large", "empty", "compressed"],
)
@with_mock_network
async def test_the_start_of_the_body_is_read_however_it_ends(
    network, respond, response, expected, request_bytes
):
    server = await network.start_server(respond(STATUS_LINE + response))
    result = await post(await network.create_client(server), server, b" " * request_bytes)
    assert (result.status, result.response_body) == (422, expected)


@with_mock_network
async def test_the_connection_is_reused_and_only_an_exempt_host_is_marked(network, monkeypatch):
    monkeypatch.setattr(ip_policy, "is_public", lambda address: address == "127.0.0.1")
    server = await network.start_server(
        respond_with(STATUS_LINE + b"Content-Length: 5000\r\n\r\n" + b"." * 5000)
    )
    for client, is_exempt in (
        (await network.create_client(server), True),
        (await network.create_client(), False),
    ):
        assert [(await post(client, server)).is_exempt_host for _ in range(2)] == [is_exempt] * 2
    assert server.connection_count == 2
