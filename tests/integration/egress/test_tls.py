import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support.mock_network import (
    HOST_NAME,
    count_sockets_to,
    post,
    wait_for_condition,
    with_mock_network,
)
from tidings.core.errors import ConfigurationError


class Certificate:
    def __init__(self, name, issuer=None, days=(-1, 1)):
        issuer, is_ca = issuer or self, not name.endswith(".test")
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name}")
        start, end = (datetime.now(UTC) + timedelta(days=offset) for offset in days)
        builder = x509.CertificateBuilder(issuer.name, self.name, self.key.public_key(), 1, start, end)
        for extension, critical in (
            (x509.BasicConstraints(is_ca, None), True),
            (x509.KeyUsage(True, False, False, False, False, is_ca, False, False, False), True),
            (x509.SubjectAlternativeName([x509.DNSName(name)]), False),
            (x509.SubjectKeyIdentifier.from_public_key(self.key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.key.public_key()), False),
        ):
            builder = builder.add_extension(extension, critical)
        self.pem = builder.sign(issuer.key, hashes.SHA256()).public_bytes(Encoding.PEM)


ROOT, UNTRUSTED_ROOT = Certificate("root"), Certificate("untrusted")
INTERMEDIATE = Certificate("intermediate", ROOT)


async def start_server_with_chain(network, *chain):
    """Serve `chain`, leaf first, and write ROOT to `root.pem` in the network's directory."""
    key = chain[0].key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (network.directory / "chain.pem").write_bytes(key + b"".join(link.pem for link in chain))
    (network.directory / "root.pem").write_bytes(ROOT.pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(network.directory / "chain.pem")
    return await network.start_server(tls=context)


async def post_with_chain(network, *chain):
    server = await start_server_with_chain(network, *chain)
    return await network.post_once(server, ca_file=str(network.directory / "root.pem"))


@with_mock_network
async def test_a_whole_chain_is_trusted(network):
    assert (await post_with_chain(network, Certificate(HOST_NAME, INTERMEDIATE), INTERMEDIATE)).status == 200


BAD_CHAINS = {
    "intermediate certificate is missing": [Certificate(HOST_NAME, INTERMEDIATE)],
    "has expired": [Certificate(HOST_NAME, ROOT, days=(-2, -1))],
    "not valid yet": [Certificate(HOST_NAME, ROOT, days=(1, 2))],
    "another host name": [Certificate("other.test", ROOT)],
    "self-signed": [Certificate(HOST_NAME)],
    "authority is not trusted": [Certificate(HOST_NAME, UNTRUSTED_ROOT), UNTRUSTED_ROOT],
}


@pytest.mark.parametrize("reason", BAD_CHAINS)
@with_mock_network
async def test_each_bad_certificate_has_its_own_reason(network, reason):
    result = await post_with_chain(network, *BAD_CHAINS[reason])
    assert result.failure == "error"
    assert [known_reason for known_reason in BAD_CHAINS if known_reason in result.error] == [reason]


@with_mock_network
async def test_plain_http_is_a_failed_handshake(network):
    async def respond_in_plaintext(peer):
        await peer.reader.read(1)
        await peer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await peer.reader.read()

    assert (
        "TLS error"
        in (await network.post_once(await network.start_server(respond_in_plaintext, tls=False))).error
    )


@pytest.mark.parametrize(
    ("url_host", "host"), [("Shop.Test.", HOST_NAME), ("straße.test", "xn--strae-oqa.test")]
)
@with_mock_network
async def test_dns_sni_and_host_use_the_canonical_host_name(network, url_host, host):
    context, sni_names = network.ca.create_server_context(host), []
    context.sni_callback = lambda _, name, __: sni_names.append(name)
    network.dns[host] = ["127.0.0.1"]
    server = await network.start_server(tls=context)
    await post(await network.create_client(server, names=[url_host]), server.get_url(host=url_host))
    assert network.queried_names == sni_names == [host]
    assert f"Host: {host}:{server.port}\r\n".encode() in server.requests[0]


@with_mock_network
async def test_a_ca_file_with_no_certificate_stops_start_up(network):
    (network.directory / "junk.pem").write_text("junk")
    with pytest.raises(ConfigurationError, match="TIDINGS_CA_FILE"):
        await network.create_client(ca_file=str(network.directory / "junk.pem"))


@with_mock_network
async def test_a_diagnosis_stops_at_the_first_failed_phase_and_sends_no_request(network):
    valid, private, refusing = (
        await network.start_server(),
        await network.start_server(),
        network.create_refusing_server(),
    )
    wrong_name_server = await network.start_server(tls=network.ca.create_server_context("other.test"))
    client = await network.create_client(valid, refusing, wrong_name_server)
    names = ["dns", "address", "connection", "tls"]
    for passed_count, url in enumerate(
        [
            valid.get_url(host="gone.test"),
            private.get_url(),
            refusing.get_url(),
            wrong_name_server.get_url(),
            valid.get_url(),
        ]
    ):
        steps = [(step.name, step.ok) for step in await client.diagnose_connection(url)]
        assert steps == [(name, index < passed_count) for index, name in enumerate(names[: passed_count + 1])]
    await wait_for_condition(lambda: not valid.open_writers)
    assert valid.requests == []


@pytest.mark.parametrize(
    ("host", "certificate_name", "is_accepted"),
    [
        ("my_app.shop.test", "*.shop.test", True),
        ("my_app.shop.test", "*.SHOP.test", True),
        ("my_app.shop.test", "my_app.shop.test", True),
        ("app.my_shop.test", "*.my_shop.test", True),
        ("my_app.shop.test", "*.other.test", False),
        ("my_app.shop.test", "my-app.shop.test", False),
        ("my_app.shop.test", "shop.test", False),
        ("my_app.eu.shop.test", "*.shop.test", False),
        ("my_app.test", "*.test", False),
    ],
)
@with_mock_network
async def test_a_wildcard_matches_one_label_with_an_underscore(network, host, certificate_name, is_accepted):
    network.dns[host] = ["127.0.0.1"]
    server = await start_server_with_chain(network, Certificate(certificate_name, ROOT))
    client = await network.create_client(server, names=[host], ca_file=str(network.directory / "root.pem"))
    result = await post(client, server.get_url(host=host))
    if is_accepted:
        assert result.status == 200
    else:
        assert "another host name" in result.error
        assert server.requests == []
        await wait_for_condition(lambda: count_sockets_to(server) == 0)
