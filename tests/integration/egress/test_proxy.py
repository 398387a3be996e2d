import base64

import pytest

from tests.support.mock_network import (
    HOST_NAME,
    OK_RESPONSE,
    SHORT_TIMEOUT_SECONDS,
    count_sockets_to,
    never_respond,
    post,
    respond_with,
    serve_tunnel,
    wait_for_condition,
    with_mock_network,
)
from tidings.core.errors import ConfigurationError, UnavailableError


@pytest.fixture(autouse=True)
def short_probe_timeout(monkeypatch):
    monkeypatch.setattr("tidings.egress.proxy.PROBE_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS * 2)


def get_proxy_settings(proxy):
    return {"egress_proxy": f"http://127.0.0.1:{proxy.port}"}


@pytest.mark.parametrize("scheme", ["http", "https"])
@with_mock_network
async def test_the_tunnel_goes_to_the_checked_address_and_the_request_keeps_its_name(network, scheme):
    network.dns["proxy.test"] = ["127.0.0.1"]
    proxy = await network.start_server(
        serve_tunnel, tls=scheme == "https" and network.ca.create_server_context("proxy.test")
    )
    server = await network.start_server(host="127.0.0.2")
    network.dns[HOST_NAME] = ["127.0.0.2"]
    client = await network.create_client(server, egress_proxy=f"{scheme}://me:p%40ss@proxy.test:{proxy.port}")
    for _ in range(2):
        result = await post(client, server.get_url())
        assert (result.status, result.peer) == (200, "127.0.0.2")
    [connect_request] = proxy.requests
    assert connect_request.startswith(b"CONNECT 127.0.0.2:%d HTTP/1.1\r\n" % server.port)
    assert b"Proxy-Authorization: Basic " + base64.b64encode(b"me:p@ss") in connect_request
    assert f"Host: {HOST_NAME}:".encode() in server.requests[0]
    assert b"Proxy" not in server.requests[0]


@pytest.mark.parametrize(
    "extra_header", [b"Content-Length: 0", b"Transfer-Encoding: chunked", b"Connection: close"]
)
@with_mock_network
async def test_framing_headers_on_an_open_tunnel_are_ignored(network, extra_header):
    proxy = await network.start_server(
        lambda peer: serve_tunnel(peer, b"HTTP/1.0 200 OK\r\n%b\r\n\r\n" % extra_header), tls=False
    )
    assert (await network.post_once(await network.start_server(), **get_proxy_settings(proxy))).status == 200


@with_mock_network
async def test_address_and_certificate_are_still_checked(network):
    proxy = await network.start_server(serve_tunnel, tls=False)
    private, wrong_name_server = (
        await network.start_server(),
        await network.start_server(tls=network.ca.create_server_context("127.0.0.1")),
    )
    client = await network.create_client(wrong_name_server, **get_proxy_settings(proxy))
    assert (await post(client, private.get_url())).failure == "private_address"
    assert proxy.connection_count == 0
    assert "another host name" in (await post(client, wrong_name_server.get_url())).error


@pytest.mark.parametrize("fault", ["down", "unreachable", "frozen", "disconnects", "login", "not HTTP"])
@with_mock_network
async def test_a_faulty_proxy_raises_unavailable_error(network, fault):
    handlers = {
        "frozen": never_respond,
        "disconnects": lambda peer: peer.read(),
        "login": respond_with(b"HTTP/1.1 407 Who\r\n\r\n"),
        "not HTTP": respond_with(b"SSH-2.0\r\n"),
    }
    if fault in handlers:
        proxy = await network.start_server(handlers[fault], tls=False)
    else:
        proxy = network.create_refusing_server() if fault == "down" else network.create_black_hole()
    with pytest.raises(UnavailableError, match="proxy") as caught:
        await network.post_once(
            await network.start_server(), 0.1, egress_proxy=f"http://me:s3cr3t@127.0.0.1:{proxy.port}"
        )
    assert "s3cr3t" not in str(caught.value)


@with_mock_network
async def test_a_proxy_that_stops_during_a_request_raises_unavailable_error(network):
    async def stop_proxy(peer):
        await peer.read()
        proxy.stop()

    proxy = await network.start_server(serve_tunnel, tls=False)
    with pytest.raises(UnavailableError, match="proxy"):
        await network.post_once(await network.start_server(stop_proxy), **get_proxy_settings(proxy))


@with_mock_network
async def test_an_unreachable_receiver_behind_a_healthy_proxy_is_the_receivers_failure(network):
    proxy = await network.start_server(serve_tunnel, tls=False)
    assert (
        "the proxy answered 503"
        in (await network.post_once(network.create_refusing_server(), **get_proxy_settings(proxy))).error
    )
    for server in network.create_black_hole(), await network.start_server(never_respond):
        assert (
            await network.post_once(server, SHORT_TIMEOUT_SECONDS, **get_proxy_settings(proxy))
        ).failure == "timeout"
    server_responding_407 = await network.start_server(respond_with(b"HTTP/1.1 407 Who\r\n\r\n"))
    assert (await network.post_once(server_responding_407, **get_proxy_settings(proxy))).status == 407
    await wait_for_condition(lambda: count_sockets_to(proxy) == 0)


@pytest.mark.parametrize("url", ["http://", "http://me:s3cr3t@proxy:port", "http://[::1"])
@with_mock_network
async def test_a_malformed_proxy_url_stops_start_up(network, url):
    with pytest.raises(ConfigurationError, match="TIDINGS_EGRESS_PROXY") as caught:
        await network.create_client(egress_proxy=url)
    assert "s3cr3t" not in str(caught.value)


def build_smokescreen_denial(reason):
    message = f"Egress proxying is denied to host '127.0.0.1:443': {reason}."
    return f"HTTP/1.1 407 Request rejected by proxy\r\nX-Smokescreen-Error: {message}\r\n\r\n".encode()


async def start_rejecting_proxy(network, connect_response, options_response=OK_RESPONSE):
    async def respond(peer):
        await peer.write(connect_response if (await peer.read()).startswith(b"CONNECT") else options_response)

    return await network.start_server(respond, tls=False)


@with_mock_network
async def test_a_destination_that_the_proxy_denies_is_the_endpoints_failure(network):
    proxy = await start_rejecting_proxy(network, build_smokescreen_denial("default rule policy used"))
    result = await network.post_once(network.create_refusing_server(), **get_proxy_settings(proxy))
    assert result.error == "Failed connecting: the proxy denied the destination (407)."


@pytest.mark.parametrize(
    "responses",
    [
        [b"HTTP/1.1 429 Too Many Requests\r\n\r\n"],
        [b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\n\r\n"],
        [b"HTTP/1.1 503 Service Unavailable\r\n\r\n"] * 2,
        [build_smokescreen_denial("Client role cannot be determined")],
    ],
)
@with_mock_network
async def test_an_overloaded_proxy_or_a_rejected_client_identity_raises_unavailable_error(network, responses):
    proxy = await start_rejecting_proxy(network, *responses)
    with pytest.raises(UnavailableError, match="proxy"):
        await network.post_once(network.create_refusing_server(), **get_proxy_settings(proxy))
