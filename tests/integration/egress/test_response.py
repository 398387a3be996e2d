import asyncio
import gzip

import pytest

from tests.support.mock_network import (
    HOST_NAME,
    LONG_TIMEOUT_SECONDS,
    OK_RESPONSE,
    SECRET,
    SHORT_TIMEOUT_SECONDS,
    count_sockets_to,
    never_respond,
    post,
    respond_and_close,
    respond_with,
    wait_for_condition,
    with_mock_network,
)

STATUS_LINE = b"HTTP/1.1 200 OK\r\n"
CHUNKED = STATUS_LINE + b"Transfer-Encoding: chunked\r\n\r\n"
GZIP_BOMB = gzip.compress(bytes(5_000_000))

IRREGULAR_RESPONSES = {
    "no reason": b"HTTP/1.1 200\r\nContent-Length: 0\r\n\r\n",
    "HTTP/1.0": b"HTTP/1.0 200 OK\r\n\r\nok",
    "bare line feeds": b"HTTP/1.1 200 OK\nContent-Length: 0\n\n",
    "bytes in the reason": b"HTTP/1.1 200 \xff\x00\xfe\r\n\r\n",
    "bytes in a header": STATUS_LINE + b"Retry-After: \xff\xfe\r\n\r\n",
    "a null in a header": STATUS_LINE + b"X: \x00\r\n\r\n",
    "a header with no colon": STATUS_LINE + b"oops\r\n\r\n",
    "a huge header": STATUS_LINE + b"X: " + b"a" * 100_000 + b"\r\n\r\n",
    "many headers": STATUS_LINE + b"X: y\r\n" * 500 + b"\r\n",
    "two lengths": STATUS_LINE + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nok",
    "a length that is no number": STATUS_LINE + b"Content-Length: -1\r\n\r\n",
    "a short body": STATUS_LINE + b"Content-Length: 100\r\n\r\nok",
    "a long body": STATUS_LINE + b"Content-Length: 1\r\n\r\nokay",
    "a bad chunk": CHUNKED + b"zz\r\n",
    "false gzip": STATUS_LINE + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\nok",
    "a gzip bomb": STATUS_LINE
    + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(GZIP_BOMB)
    + GZIP_BOMB,
    "a huge page": STATUS_LINE + b"Content-Length: 2000000\r\n\r\n" + b"<p>a" * 500_000,
    "interim responses": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: a\r\n\r\n" + OK_RESPONSE,
    "interim and malformed": b"HTTP/1.1 100 Continue\r\n\r\n" + STATUS_LINE + b"oops\r\n\r\n",
    "a second response": OK_RESPONSE + b"HTTP/1.1 500 No\r\nContent-Length: 0\r\n\r\n",
}


@pytest.mark.parametrize("handler", [respond_with, respond_and_close])
@pytest.mark.parametrize("response_name", IRREGULAR_RESPONSES)
@with_mock_network
async def test_an_irregular_2xx_response_succeeds_and_does_not_affect_the_next_request(
    network, response_name, handler
):
    server = await network.start_server(handler(IRREGULAR_RESPONSES[response_name]))
    client = await network.create_client(server)
    for _ in range(2):
        result = await post(client, server.get_url())
        assert (result.status, result.failure, result.retry_after) == (200, None, None)


@pytest.mark.parametrize("status", [200, 503])
@with_mock_network
async def test_a_status_counts_when_the_headers_are_truncated(network, status):
    server = await network.start_server(respond_and_close(b"HTTP/1.1 %d X\r\nContent-Le" % status))
    assert (await network.post_once(server)).status == status


@pytest.mark.parametrize("status", [101, 202, 204, 301, 302, 307, 308, 400, 407, 429, 500, 999])
@with_mock_network
async def test_any_status_is_reported_and_none_is_followed(network, status):
    response_start = (
        b"HTTP/1.1 %d X\r\nLocation: /next\r\nRetry-After: 120\r\nContent-Length: 0\r\n\r\n" % status
    )
    server = await network.start_server(respond_with(response_start))
    result = await network.post_once(server)
    assert (result.status, result.retry_after, len(server.requests)) == (status, "120", 1)


@pytest.mark.parametrize(
    "invalid_response",
    [
        b"SSH-2.0-%b\r\n" % SECRET.encode(),
        b"\x00\xff" * 20_000,
        b"HTTP/1.1 20",
        b"HTTP/1.1 2000 OK\r\n\r\n",
        b"HTTP/1.1 000 OK\r\n\r\n",
        b"<html>HTTP/1.1 200 OK\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\n" * 2000,
    ],
    ids=lambda invalid_response: ascii(invalid_response[:16]),
)
@with_mock_network
async def test_a_response_that_is_not_http_has_no_status(network, invalid_response):
    result = await network.post_once(await network.start_server(respond_and_close(invalid_response)))
    assert (result.failure, result.peer) == ("error", "127.0.0.1")
    assert "not valid HTTP" in result.error


@pytest.mark.parametrize(
    "response_start", [CHUNKED, STATUS_LINE + b"\r\n", STATUS_LINE + b"X: ", OK_RESPONSE]
)
@with_mock_network
async def test_an_endless_response_is_aborted(network, response_start):
    async def send_endless_body(peer):
        await peer.read()
        await peer.write(response_start)
        while True:
            await peer.write(b"1000\r\n" + b"a" * 4096 + b"\r\n")
            await asyncio.sleep(0)

    server = await network.start_server(send_endless_body)
    assert (await network.post_once(server)).status == 200
    await wait_for_condition(lambda: count_sockets_to(server) == 0)


@with_mock_network
async def test_a_body_that_arrives_after_its_headers_keeps_the_connection(network, monkeypatch):
    monkeypatch.setattr("tidings.egress.connection.BODY_TIMEOUT_SECONDS", 10)

    async def send_delayed_body(peer):
        while await peer.read():
            await peer.write(CHUNKED)
            await asyncio.sleep(0.01)
            await peer.write(b"2\r\nok\r\n0\r\n\r\n")

    server = await network.start_server(send_delayed_body)
    client = await network.create_client(server)
    assert [(await post(client, server.get_url())).status for _ in range(3)] == [200] * 3
    assert server.connection_count == 1


@pytest.mark.parametrize("broken_chunk", [b"zz\r\n", b"5\r\nab", b"ffff\r\n" + bytes(30_000)], ids=len)
@with_mock_network
async def test_a_malformed_delayed_body_does_not_change_the_status(network, broken_chunk):
    async def send_broken_body(peer):
        await peer.read()
        await peer.write(CHUNKED)
        await asyncio.sleep(0.01)
        await peer.write(broken_chunk)

    assert (await network.post_once(await network.start_server(send_broken_body))).status == 200


@with_mock_network
async def test_a_receiver_may_answer_without_reading_the_body(network):
    async def reject_before_reading(peer):
        await peer.reader.readuntil(b"\r\n\r\n")
        await peer.write(b"HTTP/1.1 413 Too large\r\nConnection: close\r\n\r\n")
        await never_respond()

    server = await network.start_server(reject_before_reading)
    assert (
        await post(await network.create_client(server), server.get_url(), body=bytes(16_000_000))
    ).status == 413


@pytest.mark.parametrize(
    "response", [STATUS_LINE + b"Connection: close\r\n\r\n", STATUS_LINE + b"oops\r\n\r\n", CHUNKED]
)
@with_mock_network
async def test_a_peer_that_never_finishes_its_tls_shutdown_holds_no_socket(network, response):
    async def stop_reading(peer):
        await peer.read()
        peer.writer.transport.pause_reading()
        await peer.write(response)
        await never_respond()

    server = await network.start_server(stop_reading)
    client = await network.create_client(server)
    results = await asyncio.gather(*(post(client, server.get_url()) for _ in range(20)))
    assert {result.status for result in results} == {200}
    await wait_for_condition(lambda: count_sockets_to(server) == 0)


async def send_headers_slowly(peer):
    await peer.read()
    await peer.write(STATUS_LINE + b"X: ")
    while True:
        await peer.write(b"a")
        await asyncio.sleep(0.02)


@with_mock_network
async def test_one_deadline_covers_every_phase_and_names_it(network):
    stalled_servers = [
        ("connecting", network.create_black_hole()),
        ("TLS", await network.start_server(never_respond, tls=False)),
        ("headers", await network.start_server(never_respond)),
        ("headers", await network.start_server(send_headers_slowly)),
    ]
    client = await network.create_client(*(server for _, server in stalled_servers))
    results = await asyncio.gather(*(post(client, server.get_url(), 1) for _, server in stalled_servers))
    for (phase, _), result in zip(stalled_servers, results, strict=True):
        assert (result.failure, result.peer) == ("timeout", "127.0.0.1")
        assert phase in result.error
    await wait_for_condition(
        lambda: sum(count_sockets_to(server) for _, server in stalled_servers) == 1
    )  # the one that fills the black hole's queue


@with_mock_network
async def test_each_request_on_one_connection_has_its_own_deadline(network):
    async def delay_third_response(peer):
        for delay_seconds in 0, 0, 2.2:
            await peer.read()
            await asyncio.sleep(delay_seconds)
            await peer.write(OK_RESPONSE)
        await never_respond()

    server = await network.start_server(delay_third_response)
    client = await network.create_client(server)
    assert [
        (await post(client, server.get_url(), timeout)).status
        for timeout in (LONG_TIMEOUT_SECONDS, 2, LONG_TIMEOUT_SECONDS)
    ] == [200] * 3
    async with asyncio.timeout(LONG_TIMEOUT_SECONDS / 2):
        assert (await post(client, server.get_url(), SHORT_TIMEOUT_SECONDS)).failure == "timeout"
    assert server.connection_count == 1


@with_mock_network
async def test_a_refused_connection_and_a_disconnect_are_described(network):
    async def disconnect(peer):
        await peer.reader.read(1)

    assert (
        await network.post_once(network.create_refusing_server())
    ).error == "Failed connecting: connection refused."
    for tls, phase in (True, "response"), (False, "TLS"):
        error = (await network.post_once(await network.start_server(disconnect, tls=tls))).error
        assert phase in error
        assert "closed" in error or "reset" in error


@pytest.mark.parametrize("failure_mode", ["refusing", "black hole", "silent", "four black holes"])
@with_mock_network
async def test_a_reachable_address_is_used_when_others_are_unreachable(network, failure_mode, monkeypatch):
    monkeypatch.setattr("tidings.egress.sockets.CONNECTION_ATTEMPT_DELAY_SECONDS", SHORT_TIMEOUT_SECONDS / 8)
    server = await network.start_server()
    other_addresses = [
        f"127.0.0.{index}" for index in range(2, 6 if failure_mode == "four black holes" else 3)
    ]
    for address in other_addresses:
        if failure_mode == "silent":
            await network.start_server(never_respond, tls=False, host=address, port=server.port)
        else:
            (network.create_refusing_server if failure_mode == "refusing" else network.create_black_hole)(
                address, server.port
            )
    network.dns[HOST_NAME] = [*other_addresses, "127.0.0.1"]
    initial_socket_count = count_sockets_to(server)
    result = await network.post_once(server)
    assert (result.status, result.peer, len(server.requests)) == (200, "127.0.0.1", 1)
    await wait_for_condition(lambda: count_sockets_to(server) == initial_socket_count + 1)


@pytest.mark.parametrize(
    ("after_status_line", "expected"),
    [
        (b"Retry-After: 600\r\nContent-Length: 2\r\n\r\nService unavailable", "600"),
        (b"oops\r\nretry-after:600 \r\n\r\n", "600"),
        (b"Retry-After: 600\nContent-Length: 1\nContent-Length: 2\n\n", "600"),
        (b"Retry-After: 600\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", "600"),
        (b"Retry-After: 600\r\nX: " + b"a" * 20_000, "600"),
        (b"Retry-After: 600\r\nContent-Le", "600"),
        (b"Retry-After: 5\r\nRetry-After: 600\r\n\r\n", "5, 600"),
        (b"Retry-After: 60", None),
        (b"oops\r\n\r\nRetry-After: 600\r\n", None),
        (b"\r\nRetry-After: 600\r\n", None),
    ],
    ids=lambda value: ascii(value)[:50],
)
@with_mock_network
async def test_retry_after_is_read_from_a_malformed_response(network, after_status_line, expected):
    interim_response = b"HTTP/1.1 103 Hints\r\nRetry-After: 1\r\n\r\n"
    response = interim_response + b"HTTP/1.1 503 X\r\n" + after_status_line
    result = await network.post_once(await network.start_server(respond_and_close(response)))
    assert (result.status, result.retry_after) == (503, expected)
