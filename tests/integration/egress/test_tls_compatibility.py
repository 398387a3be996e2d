"""Certificates that curl accepts, and handshake errors that name their cause."""

import asyncio
import socket
import ssl
import subprocess
from contextlib import suppress

import pytest

from tests.support.mock_network import (
    HOST_NAME,
    LONG_TIMEOUT_SECONDS,
    MockServer,
    count_sockets_to,
    never_respond,
    post,
    wait_for_condition,
    with_mock_network,
)


def start_blocking_server(network, context):
    """Accept one connection. Unlike an asyncio server, a blocking socket sends TLS alerts."""
    server = MockServer()
    listener = network.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(LONG_TIMEOUT_SECONDS)
    server.port = listener.getsockname()[1]

    def run_handshake():
        with suppress(OSError):
            context.wrap_socket(listener.accept()[0], server_side=True).close()

    network.handlers.append(asyncio.create_task(asyncio.to_thread(run_handshake)))
    return server


async def get_handshake_error(network, context, sends_alert):
    server = (
        start_blocking_server(network, context) if sends_alert else await network.start_server(tls=context)
    )
    error = (await network.post_once(server)).error
    assert error.startswith("Failed in the TLS handshake")
    return error


@pytest.mark.parametrize("sends_alert", [True, False])
@with_mock_network
async def test_no_shared_cipher_is_named(network, sends_alert):
    context = network.ca.create_server_context(HOST_NAME)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE-ECDSA-AES128-SHA")
    assert "cipher" in await get_handshake_error(network, context, sends_alert)


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion:DeprecationWarning")
@pytest.mark.parametrize("sends_alert", [True, False])
@with_mock_network
async def test_no_shared_tls_version_is_named(network, sends_alert):
    context = network.ca.create_server_context(HOST_NAME)
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_1
    assert "TLS version" in await get_handshake_error(network, context, sends_alert)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("sends_alert", [True, False])
@with_mock_network
async def test_a_required_client_certificate_is_named(network, sends_alert, version):
    context = network.ca.create_server_context(HOST_NAME)
    context.maximum_version, context.verify_mode = version, ssl.CERT_REQUIRED
    context.load_verify_locations(network.ca.ca_file)
    assert "client certificate" in await get_handshake_error(network, context, sends_alert)


@with_mock_network
async def test_a_disconnect_after_an_accepted_handshake_does_not_mention_certificates(network):
    assert (
        "certificate"
        not in (await network.post_once(await network.start_server(lambda peer: peer.read()))).error
    )


@pytest.mark.parametrize("addresses", [["127.0.0.2", "127.0.0.1"], ["127.0.0.1", "127.0.0.2"]])
@with_mock_network
async def test_phase_cause_and_peer_come_from_one_address(network, addresses):
    server = await network.start_server(lambda peer: peer.reader.read(65536), tls=False)
    network.create_refusing_server("127.0.0.2", server.port)
    network.dns[HOST_NAME] = addresses
    result = await network.post_once(server)
    assert result.peer == "127.0.0.1"
    assert "TLS handshake" in result.error
    assert "refused" not in result.error


@with_mock_network
async def test_a_timeout_names_the_address_that_was_still_pending(network):
    server = await network.start_server(tls=network.ca.create_server_context("other.test"))
    network.create_black_hole("127.0.0.2", server.port)
    network.dns[HOST_NAME] = ["127.0.0.1", "127.0.0.2"]
    result = await network.post_once(server, 1)
    assert (result.error, result.peer) == ("Timed out connecting.", "127.0.0.2")


@with_mock_network
async def test_at_most_three_addresses_are_dialed_at_once(network, monkeypatch):
    monkeypatch.setattr("tidings.egress.sockets.CONNECTION_ATTEMPT_DELAY_SECONDS", 0.02)
    network.dns[HOST_NAME] = [f"127.0.0.{index}" for index in range(1, 9)]
    port, servers = 0, []
    for address in network.dns[HOST_NAME]:
        servers.append(await network.start_server(never_respond, tls=False, host=address, port=port))
        port = servers[0].port
    request = asyncio.create_task(network.post_once(servers[0]))
    await wait_for_condition(lambda: servers[-1].connection_count and count_sockets_to(servers[0]) == 3)
    request.cancel()
    await wait_for_condition(lambda: count_sockets_to(servers[0]) == 0)


@with_mock_network
async def test_a_host_with_an_underscore_still_needs_a_trusted_issuer(network):
    host = "my_app.shop.test"
    network.dns[host] = ["127.0.0.1"]
    server = await network.start_server(tls=network.ca.create_server_context("*.shop.test"))
    client = await network.create_client(server, names=[host], ca_file=None)
    assert "issuer is unknown" in (await post(client, server.get_url(host=host))).error


@pytest.mark.parametrize("host", [HOST_NAME, "my_shop.test"])
@with_mock_network
async def test_a_ca_from_plain_openssl_req_is_trusted(network, host):
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        f"req -x509 {new_key} -subj /CN=private -keyout private.key -out private.pem",
        f"req {new_key} -subj /CN={host} -keyout leaf.key -out leaf.csr",
        "x509 -req -in leaf.csr -CA private.pem -CAkey private.key -set_serial 1 -out leaf.pem",
    ):
        subprocess.run(
            ["openssl", *arguments.split()], cwd=network.directory, check=True, capture_output=True
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(network.directory / "leaf.pem", network.directory / "leaf.key")
    network.dns[host] = ["127.0.0.1"]
    server = await network.start_server(tls=context)
    client = await network.create_client(server, names=[host], ca_file=str(network.directory / "private.pem"))
    result = await post(client, server.get_url(host=host))
    assert (result.status, result.error) == (200, None)
