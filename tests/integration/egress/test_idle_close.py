"""An error response that a server sends to close an idle connection can cross the next request."""

import pytest

from tests.support.mock_network import OK_RESPONSE, post, respond_and_close, with_mock_network
from tidings.egress.responses import Response, is_idle_close_notice


def build_response(status, headers=b"Connection: close\r\n"):
    return b"HTTP/1.1 %d X\r\n%bContent-Length: 0\r\n\r\n" % (status, headers)


async def post_on_reused_connection(network, second_response):
    async def respond_twice(peer):
        for response in OK_RESPONSE, second_response:
            await peer.read()
            await peer.write(response)

    server = await network.start_server(respond_twice)
    client = await network.create_client(server)
    await post(client, server.get_url())
    return await post(client, server.get_url()), server


@pytest.mark.parametrize(
    "idle_close_response",
    [
        *map(build_response, (400, 408, 500, 503)),
        b"HTTP/1.0 408 Request Time-out\r\n\r\n<html>",
        b"HTTP/1.0 400 Bad request\r\nContent-Length: 0\r\n\r\n",
        build_response(503, b"connection: Close\r\n") + b"longer than Content-Length",
    ],
)
@with_mock_network
async def test_an_idle_close_notice_is_retried_on_a_new_connection(network, idle_close_response):
    result, server = await post_on_reused_connection(network, idle_close_response)
    assert (result.status, server.connection_count) == (200, 2)


@pytest.mark.parametrize(
    "response",
    [
        *map(build_response, (200, 401, 404, 410, 413, 429)),
        build_response(503, b"Connection: close\r\nRetry-After: 5\r\n"),
        build_response(503, b""),
    ],
)
@with_mock_network
async def test_a_response_to_the_request_is_not_retried(network, response):
    result, server = await post_on_reused_connection(network, response)
    assert (result.status, len(server.requests)) == (int(response.split()[1]), 2)


@with_mock_network
async def test_an_error_on_a_new_connection_is_not_retried(network):
    server = await network.start_server(respond_and_close(build_response(408)))
    assert ((await network.post_once(server)).status, len(server.requests)) == (408, 1)


def test_a_late_error_is_not_an_idle_close_notice():
    response = Response(503, {}, closes_connection=True)
    assert is_idle_close_notice(response, elapsed_seconds=0.3)
    assert not is_idle_close_notice(response, elapsed_seconds=3)
