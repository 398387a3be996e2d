"""The handshake budget, and the reuse of connections and TLS sessions."""

import asyncio
from math import inf
from time import monotonic

import pytest

from tests.support.mock_network import OK_RESPONSE, post, respond_and_close, respond_with, with_mock_network
from tidings.egress import pool


async def get_grant_order(connection_pool, origins):
    granted = []

    async def reserve(origin):
        await connection_pool.reserve(origin)
        granted.append(origin)

    await asyncio.gather(*map(reserve, origins))
    return granted


async def test_an_origins_first_connection_has_priority_over_additional_connections():
    assert (await get_grant_order(pool.Pool(), ["busy"] * 20 + ["new"]))[:2] == ["busy", "new"]


async def test_neither_the_oldest_nor_the_newest_origin_waits_for_all_the_others():
    granted = await get_grant_order(pool.Pool(), [str(index) for index in range(50)])
    assert granted[:5] == ["0", "49", "1", "48", "2"]


@pytest.mark.parametrize(
    ("durations_seconds", "is_high_priority"),
    [([10, 40, 30, 12, 50, 25], True), ([10, 40, 30, 45, 50, 25], False)],
    ids=["variable latency", "queueing"],
)
async def test_only_consecutive_slow_requests_lower_an_origins_priority(durations_seconds, is_high_priority):
    connection_pool = pool.Pool()
    reservations = [await connection_pool.reserve("a") for _ in range(3)]
    for seconds in durations_seconds:
        reservation = reservations.pop()
        reservation.reused_at = monotonic() - seconds
        connection_pool.release(reservation)
        reservations += [await connection_pool.reserve("a") for _ in range(2)]  # the concurrency keeps rising
    assert connection_pool._is_high_priority(connection_pool._origins["a"]) is is_high_priority


async def test_a_cancelled_reservation_leaks_no_state():
    connection_pool = pool.Pool()
    first = await connection_pool.reserve("a")
    waiting = [asyncio.create_task(connection_pool.reserve(origin)) for origin in "aabc"]
    await asyncio.sleep(0)
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    connection_pool.release(first)
    connection_pool.release(await connection_pool.reserve("b"))
    assert not connection_pool._origins and not connection_pool._saturated_origins


@with_mock_network
async def test_waiting_requests_reuse_a_released_connection(network, monkeypatch):
    monkeypatch.setattr(pool, "HANDSHAKE_INTERVAL_SECONDS", 3600)
    client = await network.create_client(server := await network.start_server(respond_with(OK_RESPONSE)))
    results = await asyncio.gather(*(post(client, server.get_url()) for _ in range(50)))
    assert {result.status for result in results} == {200}
    assert sum(result.connect_seconds > 0 for result in results) == 1


@with_mock_network
async def test_a_second_connection_resumes_the_tls_session(network):
    resumed = []

    async def record_resumption(peer):
        resumed.append(peer.writer.get_extra_info("ssl_object").session_reused)
        await respond_and_close(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")(peer)

    client = await network.create_client(server := await network.start_server(record_resumption))
    assert [(await post(client, server.get_url())).status for _ in range(3)] == [200] * 3
    assert resumed == [False, True, True]


@with_mock_network
async def test_an_unused_reservation_records_no_request_duration(network):
    client = await network.create_client(server := await network.start_server(respond_with(OK_RESPONSE)))
    await post(client, server.get_url())
    [(origin, state)] = client.pool._origins.items()
    client.pool.release(await client.pool.reserve(origin))
    assert state.min_request_seconds == inf
    await post(client, server.get_url())
    assert state.min_request_seconds < inf
