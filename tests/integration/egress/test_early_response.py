"""Receivers that respond before they have read the request body."""

import asyncio
import os
import socket
import time
from contextlib import suppress

import pytest

from tests.support.mock_network import (
    HOST_NAME,
    LONG_TIMEOUT_SECONDS,
    OK_RESPONSE,
    MockServer,
    count_sockets_to,
    post,
    serve_tunnel,
    wait_for_condition,
    with_mock_network,
)
from tidings.egress.connection import Connection

BODY = os.urandom(250_000)
CLOSING_RESPONSE = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
EARLY_RESPONSES = {
    "close": CLOSING_RESPONSE,
    "keep-alive": OK_RESPONSE,
    "HTTP/1.0": b"HTTP/1.0 200 OK\r\n\r\n",
    "malformed": b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nokay",
    "oversized": b"HTTP/1.1 200 OK\r\nContent-Length: 40000\r\n\r\n" + bytes(40_000),
}


def start_early_responder(network, response, handle_body):
    """Accept one connection with small TCP buffers. `server.body_task` resolves to handle_body's result."""
    server = MockServer()
    listener = network.stack.enter_context(socket.socket())
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)
    listener.settimeout(LONG_TIMEOUT_SECONDS)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    server.port = listener.getsockname()[1]
    context = network.ca.create_server_context(HOST_NAME)

    def handle_connection():
        connection = network.stack.enter_context(context.wrap_socket(listener.accept()[0], server_side=True))
        connection.settimeout(LONG_TIMEOUT_SECONDS)
        first_chunk = connection.recv(4096).partition(b"\r\n\r\n")[2]
        connection.sendall(response)
        return handle_body(connection, first_chunk)

    server.body_task = asyncio.create_task(asyncio.to_thread(handle_connection))
    return server


def read_slowly(connection, body, interval_seconds=0.01):
    with connection, suppress(OSError):
        while len(body) < len(BODY) and (chunk := connection.recv(16_384)):
            body += chunk
            time.sleep(interval_seconds)
    return body


def stop_reading(connection, body):
    return connection


@pytest.fixture
def small_send_buffer(monkeypatch):
    """On loopback the kernel's send buffer can grow to hold the whole body."""
    connection_made = Connection.connection_made

    def limit_send_buffer(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32_768)
        connection_made(self, transport)

    monkeypatch.setattr(Connection, "connection_made", limit_send_buffer)


@pytest.mark.usefixtures("small_send_buffer")
@pytest.mark.parametrize("response_name", EARLY_RESPONSES)
@with_mock_network
async def test_a_slow_reader_gets_the_whole_body_after_an_early_2xx(network, response_name):
    server = start_early_responder(network, EARLY_RESPONSES[response_name], read_slowly)
    client = await network.create_client(server)
    async with client:  # closes pooled connections as soon as post returns
        assert (await post(client, server.get_url(), body=BODY)).status == 200
    assert await server.body_task == BODY


@pytest.mark.usefixtures("small_send_buffer")
@pytest.mark.parametrize("scheme", ["http", "https"])
@with_mock_network
async def test_a_slow_reader_behind_a_proxy_gets_the_whole_body(network, scheme):
    proxy = await network.start_server(serve_tunnel, tls=scheme == "https")
    server = start_early_responder(network, CLOSING_RESPONSE, read_slowly)
    client = await network.create_client(server, egress_proxy=f"{scheme}://{HOST_NAME}:{proxy.port}")
    assert (await post(client, server.get_url(), body=BODY)).status == 200
    assert await server.body_task == BODY


@pytest.mark.usefixtures("small_send_buffer")
@pytest.mark.parametrize("keeps_reading", [True, False])
@with_mock_network
async def test_a_half_closed_receiver_gets_the_body_but_cannot_hold_the_socket(network, keeps_reading):
    def half_close(connection, body):
        socket.socket.shutdown(connection, socket.SHUT_WR)  # SSLSocket.shutdown would also stop decrypting
        return read_slowly(connection, body) if keeps_reading else None

    server = start_early_responder(network, CLOSING_RESPONSE, half_close)
    result = await post(
        await network.create_client(server),
        server.get_url(),
        LONG_TIMEOUT_SECONDS if keeps_reading else 1,
        BODY,
    )
    assert result.status == 200
    assert await server.body_task == (BODY if keeps_reading else None)
    await wait_for_condition(lambda: count_sockets_to(server) == 0)


@with_mock_network
async def test_a_receiver_that_buffers_in_user_space_gets_the_whole_body(network):
    received_body = asyncio.get_running_loop().create_future()

    async def read_after_delay(peer):
        await peer.reader.readuntil(b"\r\n\r\n")
        peer.writer.transport.pause_reading()
        await peer.write(CLOSING_RESPONSE)
        await asyncio.sleep(0.2)
        peer.writer.transport.resume_reading()
        received_body.set_result(await peer.reader.read())

    server = await network.start_server(read_after_delay)
    assert (await post(await network.create_client(server), server.get_url(), body=BODY)).status == 200
    assert await asyncio.wait_for(received_body, 5) == BODY


@pytest.mark.parametrize("response_name", ["close", "keep-alive", "malformed"])
@with_mock_network
async def test_a_receiver_that_stops_reading_is_disconnected_and_its_2xx_counts(network, response_name):
    server = start_early_responder(network, EARLY_RESPONSES[response_name], stop_reading)
    assert (await post(await network.create_client(server), server.get_url(), 1, BODY)).status == 200
    await wait_for_condition(lambda: count_sockets_to(server) == 0)
    assert len(await asyncio.to_thread(read_slowly, await server.body_task, b"", 0)) < len(BODY) / 2


@with_mock_network
async def test_a_body_that_the_deadline_truncates_during_reading_is_a_timeout(network):
    server = start_early_responder(
        network, CLOSING_RESPONSE, lambda *arguments: read_slowly(*arguments, 0.15)
    )
    result = await post(await network.create_client(server), server.get_url(), 1.5, BODY)
    assert (result.status, result.failure) == (None, "timeout")
    assert "request body" in result.error
    assert len(await server.body_task) < len(BODY)


@with_mock_network
async def test_a_2xx_counts_if_the_receiver_closes_without_reading(network):
    def close_after_delay(connection, body):
        time.sleep(0.1)
        connection.close()

    server = start_early_responder(network, CLOSING_RESPONSE, close_after_delay)
    assert (await post(await network.create_client(server), server.get_url(), body=BODY)).status == 200


@with_mock_network
async def test_an_early_error_stops_the_upload_and_the_connection_is_not_reused(network):
    server = start_early_responder(network, b"HTTP/1.1 413 X\r\nContent-Length: 0\r\n\r\n", stop_reading)
    assert (await post(await network.create_client(server), server.get_url(), body=BODY)).status == 413
    await wait_for_condition(lambda: count_sockets_to(server) == 0)


@with_mock_network
async def test_cancelling_during_the_upload_closes_the_socket(network):
    server = start_early_responder(network, CLOSING_RESPONSE, stop_reading)
    request = asyncio.create_task(post(await network.create_client(server), server.get_url(), body=BODY))
    await server.body_task
    await asyncio.wait([request], timeout=0.1)
    assert request.cancel()
    await wait_for_condition(lambda: count_sockets_to(server) == 0)
