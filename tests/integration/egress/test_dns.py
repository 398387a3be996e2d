import asyncio
import socket

import pytest

from tests.support.mock_network import (
    HOST_NAME,
    OK_RESPONSE,
    SHORT_TIMEOUT_SECONDS,
    never_respond,
    post,
    wait_for_condition,
    with_mock_network,
)
from tidings.core.errors import UnavailableError
from tidings.egress import dns as egress_dns
from tidings.egress import ip_policy, pool
from tidings.egress.dns import SystemDnsLookup


async def raise_os_error():
    raise OSError


def create_unaccepting_listener(network):
    """Return a listener that never accepts, so that even a closed connection stays in its queue."""
    server = network.create_refusing_server()
    server.socket.listen()
    server.socket.setblocking(False)
    return server


def assert_no_connection(server):
    with pytest.raises(BlockingIOError):
        server.socket.accept()


@pytest.mark.parametrize(
    "host",
    [
        *(HOST_NAME, "mapped.test", "127.0.0.1", "127.0.0.1.", "127.1", "0x7f.1", "0x7f000001", "2130706433"),
        *("0177.0.0.1", "１２７。０。０。１", "[::ffff:127.0.0.1]", "[::ffff:7f00:1]"),
    ],
)
@with_mock_network
async def test_a_private_address_is_not_dialed_in_any_notation(network, host):
    network.dns["mapped.test"] = ["::ffff:127.0.0.1"]
    forbidden = create_unaccepting_listener(network)
    client = await network.create_client(
        network.create_refusing_server()
    )  # the same name is exempt on another port only
    result = await post(client, forbidden.get_url(host=host), SHORT_TIMEOUT_SECONDS)
    assert (result.failure, result.peer) == ("private_address", None)
    assert "127" not in result.error
    assert_no_connection(forbidden)


@pytest.mark.parametrize("later_addresses", [["127.0.0.1"], ["127.0.0.2", "127.0.0.1"]])
@with_mock_network
async def test_a_name_that_later_resolves_to_a_private_address_is_not_dialed(
    network, later_addresses, monkeypatch
):
    async def respond_once(peer):
        await peer.read()
        await peer.write(OK_RESPONSE)

    monkeypatch.setattr(ip_policy, "is_public", lambda address: address == "127.0.0.2")
    forbidden = create_unaccepting_listener(network)
    server = await network.start_server(respond_once, host="127.0.0.2", port=forbidden.port)
    client = await network.create_client()
    network.dns[HOST_NAME] = ["127.0.0.2"]
    assert (await post(client, server.get_url())).status == 200
    network.dns[HOST_NAME] = later_addresses
    assert (await post(client, server.get_url())).failure == "private_address"
    assert network.queried_names == [HOST_NAME, HOST_NAME]
    assert_no_connection(forbidden)


@with_mock_network
async def test_a_busy_endpoint_picks_up_a_dns_change_while_the_old_address_still_responds(
    network, monkeypatch
):
    monkeypatch.setattr(pool, "LIFETIME_SECONDS", 0.2)
    old = await network.start_server()
    new = await network.start_server(host="127.0.0.2", port=old.port)
    client = await network.create_client(old)
    await post(client, old.get_url())
    network.dns[HOST_NAME] = ["127.0.0.2"]
    async with asyncio.timeout(10):
        while not new.requests:
            assert (await post(client, old.get_url())).status == 200


@pytest.mark.parametrize(
    ("answer", "failure", "expected_text"),
    [
        ([], "error", "not found"),
        (raise_os_error, "error", "DNS query failed"),
        (never_respond, "timeout", "DNS"),
    ],
)
@with_mock_network
async def test_one_failing_name_is_the_receivers_fault(network, answer, failure, expected_text):
    network.dns[HOST_NAME] = answer
    result = await network.post_once(network.create_refusing_server(), SHORT_TIMEOUT_SECONDS)
    assert result.failure == failure
    assert expected_text in result.error


@pytest.mark.parametrize("answer", [raise_os_error, never_respond])
@with_mock_network
async def test_a_resolver_that_fails_for_every_name_raises_unavailable_error(network, answer, monkeypatch):
    monkeypatch.setattr(egress_dns, "PROBE_TIMEOUT_SECONDS", 0.1)
    network.dns = {"*": answer}
    with pytest.raises(UnavailableError, match="resolver"):
        await network.post_once(network.create_refusing_server(), 0.1)


class DnsServer(asyncio.DatagramProtocol):
    """Resolves `shop.test`. Ignores names that start with `blocked`, and returns SERVFAIL for `broken`."""

    address = "127.0.0.1"

    def __init__(self):
        self.ignored = set()

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, query, sender):
        end = query.index(0, 12) + 5
        name, wants_ipv4 = query[12 : end - 5].lower(), query[end - 3] == 1
        if name[1:].startswith(b"blocked"):
            self.ignored.add(name)
            return
        code = 0 if name == b"\4shop\4test" else 2 if name[1:].startswith(b"broken") else 3
        has_answer = code == 0 and wants_ipv4
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(self.address) if has_answer else b""
        header = query[:2] + bytes([0x81, 0x80 | code, 0, 1, 0, has_answer, 0, 0, 0, 0])
        self.transport.sendto(header + query[12:end] + record, sender)


async def start_dns_server(network):
    loop = asyncio.get_running_loop()
    transport, dns = await loop.create_datagram_endpoint(DnsServer, local_addr=("127.0.0.1", 0))
    network.stack.callback(transport.close)
    return dns, SystemDnsLookup([f"127.0.0.1:{transport.get_extra_info('sockname')[1]}"])


@with_mock_network
async def test_unanswered_queries_do_not_block_the_lookup_of_another_name(network):
    dns, resolver = await start_dns_server(network)
    old = await network.start_server()
    await network.start_server(host="127.0.0.2", port=old.port)
    client = await network.create_client(old, resolver=resolver)
    urls, blocked = [old.get_url(host=f"blocked{index}.test") for index in range(1000)], []
    for start in range(0, len(urls), 50):  # in batches, or the mock's UDP socket drops queries
        blocked.extend(asyncio.create_task(post(client, url)) for url in urls[start : start + 50])
        await wait_for_condition(lambda: len(dns.ignored) >= len(blocked))
    assert (await post(client, old.get_url())).peer == "127.0.0.1"
    old.stop()
    dns.address = "127.0.0.2"
    result_after_move = await post(client, old.get_url())
    assert (result_after_move.status, result_after_move.peer) == (200, "127.0.0.2")
    for request in blocked:
        request.cancel()
    await asyncio.gather(*blocked, return_exceptions=True)


@with_mock_network
async def test_real_dns_failures_are_attributed_to_the_receiver_or_the_resolver(network):
    dns, resolver = await start_dns_server(network)
    server = network.create_refusing_server()
    client = await network.create_client(resolver=resolver)
    assert "not found" in (await post(client, server.get_url(host="gone.test"))).error
    assert "DNS query failed" in (await post(client, server.get_url(host="broken.test"))).error
    assert (
        await post(client, server.get_url(host="blocked.test"), SHORT_TIMEOUT_SECONDS)
    ).failure == "timeout"
    dns.transport.close()
    with pytest.raises(UnavailableError):
        await post(client, server.get_url(), SHORT_TIMEOUT_SECONDS)


@with_mock_network
async def test_localhost_needs_no_dns_server(network):
    dns, resolver = await start_dns_server(network)
    dns.transport.close()
    assert "127.0.0.1" in await resolver("localhost")
    await resolver.close()


@with_mock_network
async def test_a_resolver_that_rejects_single_label_names_counts_as_healthy(network):
    async def resolve_like_systemd(name):
        if name == HOST_NAME or "." not in name.rstrip("."):
            raise OSError
        return []

    assert (
        "DNS query failed"
        in (await network.post_once(network.create_refusing_server(), resolver=resolve_like_systemd)).error
    )
