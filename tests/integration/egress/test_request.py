import asyncio
import os
import resource

import pytest

from tests.support.mock_network import (
    HOST_NAME,
    LONG_TIMEOUT_SECONDS,
    OK_RESPONSE,
    count_sockets_to,
    never_respond,
    post,
    respond_with,
    wait_for_condition,
    with_mock_network,
)
from tidings.core.errors import UnavailableError
from tidings.egress import pool
from tidings.egress.client import SendResult
from tidings.egress.connection import BASE_MEMORY_BYTES


@with_mock_network
async def test_a_request_has_exactly_the_default_and_given_headers(network):
    server = await network.start_server()
    client = await network.create_client(server, brand="Acme")
    result = await client.post(server.get_url(), {"webhook-id": "m1"}, b'{ "a":10.10}', LONG_TIMEOUT_SECONDS)
    assert result == SendResult(status=200, peer="127.0.0.1", connect_seconds=result.connect_seconds)
    assert server.requests[0].decode().split("\r\n") == [
        "POST /hook HTTP/1.1",
        f"Host: {HOST_NAME}:{server.port}",
        "User-Agent: Acme-Webhook/1.0",
        "Content-Type: application/json",
        "Accept: */*",
        "webhook-id: m1",
        "Content-Length: 12",
        "",
        '{ "a":10.10}',
    ]


@with_mock_network
async def test_path_and_query_are_sent_as_registered(network):
    server = await network.start_server()
    client = await network.create_client(server)
    unchanged_targets = ["/a%2fb%7E?sig=%2B%3d+x&&y", "//a/./../b", "/a?", "/%zz?q=[1]|{2}", "/;a=b?c=/d?e"]
    expected = {target: target for target in unchanged_targets} | {
        "": "/",
        "?a": "/?a",
        "/é?ü": "/%C3%A9?%C3%BC",
    }
    for target in expected:
        await post(client, server.get_url(target))
    assert [request.split()[1].decode() for request in server.requests] == list(expected.values())


@with_mock_network
async def test_bodies_of_any_size_share_a_connection(network):
    server = await network.start_server()
    client = await network.create_client(server)
    for size in 0, 1, 3000, 2_000_000, 1:
        body = os.urandom(size)
        assert (await post(client, server.get_url(), body=body)).status == 200
        assert server.requests[-1].partition(b"\r\n\r\n")[2] == body
    assert server.connection_count == 1


@with_mock_network
async def test_no_cookie_is_kept(network):
    server = await network.start_server(respond_with(b"HTTP/1.1 204 OK\r\nSet-Cookie: session=abc\r\n\r\n"))
    client = await network.create_client(server)
    await post(client, server.get_url())
    await post(client, server.get_url())
    assert server.requests[0] == server.requests[1]


@with_mock_network
async def test_proxy_variables_and_netrc_are_ignored(network, monkeypatch):
    server, proxy = await network.start_server(), await network.start_server(tls=False)
    (network.directory / "netrc").write_text(f"machine {HOST_NAME} login me password mine")
    monkeypatch.setenv("NETRC", str(network.directory / "netrc"))
    for name in "https_proxy", "HTTPS_PROXY", "ALL_PROXY":
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
    assert (await post(await network.create_client(server), server.get_url())).status == 200
    assert proxy.connection_count == 0
    assert b"Authorization" not in server.requests[0]


@pytest.mark.parametrize("reads_first", [True, False])
@with_mock_network
async def test_a_connection_closed_during_reuse_is_retried_transparently(network, reads_first):
    async def respond_once(peer):
        await peer.read()
        await peer.write(OK_RESPONSE)
        if reads_first:
            await peer.read()

    server = await network.start_server(respond_once)
    client = await network.create_client(server)
    assert [(await post(client, server.get_url())).status for _ in range(5)] == [200] * 5
    assert server.connection_count == 5


@with_mock_network
async def test_a_failure_on_a_reused_connection_is_retried_once_on_a_new_connection(network):
    barrier = asyncio.Barrier(3)

    async def fail_after_three_connections(peer):
        await peer.read()
        if peer.server.connection_count <= 3:
            await barrier.wait()
            await peer.write(OK_RESPONSE)
            await peer.read()

    server = await network.start_server(fail_after_three_connections)
    client = await network.create_client(server)
    await asyncio.gather(*(post(client, server.get_url()) for _ in range(3)))
    assert (await post(client, server.get_url())).failure == "error"
    assert (len(server.requests), server.connection_count) == (5, 4)


@with_mock_network
async def test_no_request_waits_for_another(network):
    barrier = asyncio.Barrier(300)

    async def respond_after_barrier(peer):
        await peer.read()
        await barrier.wait()
        await peer.write(OK_RESPONSE)
        await never_respond()

    server = await network.start_server(respond_after_barrier)
    client = await network.create_client(server)
    results = await asyncio.gather(*(post(client, server.get_url()) for _ in range(300)))
    assert {result.status for result in results} == {200}


@with_mock_network
async def test_concurrent_requests_share_one_dns_lookup(network):
    client = await network.create_client(server := await network.start_server(respond_with(OK_RESPONSE)))
    reservations = [await client.pool.reserve(server.get_url()) for _ in range(20)]
    await asyncio.gather(
        *(
            client.post(server.get_url(), {}, b"{}", LONG_TIMEOUT_SECONDS, reservation)
            for reservation in reservations
        )
    )
    for reservation in reservations:
        client.pool.release(reservation)
    assert network.queried_names == [HOST_NAME]


@with_mock_network
async def test_idle_connections_are_bounded_by_their_memory(network, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_BYTES", 4 * BASE_MEMORY_BYTES + 100)
    names = [f"n{index}.{HOST_NAME}" for index in range(12)]
    network.dns["*"] = ["127.0.0.1"]
    server = await network.start_server(tls=network.ca.create_server_context(*names))
    client = await network.create_client(server, names=names)
    for name in [*names, *names[-4:]]:
        assert (await post(client, server.get_url(host=name))).status == 200
    assert server.connection_count == 12
    await wait_for_condition(lambda: count_sockets_to(server) == 4)
    await post(client, server.get_url(host=names[-1]), body=bytes(2 * BASE_MEMORY_BYTES))
    await wait_for_condition(lambda: count_sockets_to(server) == 2)


@with_mock_network
async def test_an_idle_connection_is_closed_after_its_lifetime(network, monkeypatch):
    monkeypatch.setattr(pool, "LIFETIME_SECONDS", 0.1)
    server = await network.start_server()
    assert (await network.post_once(server)).status == 200
    await wait_for_condition(lambda: count_sockets_to(server) == 0)


@with_mock_network
async def test_a_cancelled_request_leaves_no_socket(network):
    server = await network.start_server(respond_with(b""))
    request = asyncio.create_task(post(await network.create_client(server), server.get_url()))
    await wait_for_condition(lambda: server.requests)
    request.cancel()
    with pytest.raises(asyncio.CancelledError):
        await request
    await wait_for_condition(lambda: count_sockets_to(server) == 0)


@pytest.mark.parametrize("addresses", [["127.0.0.1"], ["127.0.0.1", "127.0.0.2"]])
@with_mock_network
async def test_file_descriptor_exhaustion_raises_unavailable_error(network, addresses):
    network.dns[HOST_NAME] = addresses
    server = await network.start_server()
    network.create_refusing_server("127.0.0.2", server.port)
    client = await network.create_client(server)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(UnavailableError, match="too many open files"):
            await post(client, server.get_url())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (await post(client, server.get_url())).status == 200


@with_mock_network
async def test_an_internal_error_is_reported_as_a_failure(network):
    server = await network.start_server()
    client = await network.create_client(server)
    result = await client.post(server.get_url(), {"X-Token": "s3cr3t\r\nX: y"}, b"{}", LONG_TIMEOUT_SECONDS)
    assert result.failure == "error"
    assert result.error.endswith("internal error (ValueError).")
    assert (await post(client, "https://a..test/")).error == "The URL must have a valid host name."
    assert server.requests == []
    assert (await post(client, server.get_url())).status == 200


@pytest.mark.parametrize("name", ["Accept", "accept", "ACCEPT"])
@with_mock_network
async def test_an_endpoints_accept_header_replaces_the_default(network, name):
    server = await network.start_server()
    await (await network.create_client(server)).post(
        server.get_url(), {name: "text/plain"}, b"{}", LONG_TIMEOUT_SECONDS
    )
    lines = server.requests[0].decode().split("\r\n")
    assert [line for line in lines if line.lower().startswith("accept")] == [f"{name}: text/plain"]


@with_mock_network
async def test_the_request_target_uses_the_whatwg_percent_encode_sets(network):
    server = await network.start_server()
    await post(await network.create_client(server), server.get_url("/|[]^{}`\"<>'?|[]^{}`\"<>'\\?"))
    assert server.requests[0].split()[1] == b"/|[]%5E%7B%7D%60%22%3C%3E'?|[]^{}`%22%3C%3E%27\\?"
