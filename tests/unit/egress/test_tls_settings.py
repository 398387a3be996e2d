import ssl
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support.receiver_auth import get_ca_pem, issue_client_certificate
from tidings.core.errors import RequestError
from tidings.core.receiver_auth import TlsSettings
from tidings.core.tls import create_client_context
from tidings.egress import tls

CA = trustme.CA()
VALID = issue_client_certificate(CA)


def encode_key(key, encryption):
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
    ).decode()


ENCRYPTED_KEY = encode_key(
    serialization.load_pem_private_key(VALID["key"].encode(), None),
    serialization.BestAvailableEncryption(b"passphrase"),
)
OTHER_TYPE_KEY = encode_key(Ed25519PrivateKey.generate(), serialization.NoEncryption())
INVALID_SETTINGS = [
    ({"certificate": VALID["certificate"]}, "`tls.certificate` and `tls.key` must be set together"),
    ({"key": VALID["key"]}, "`tls.certificate` and `tls.key` must be set together"),
    (VALID | {"key": issue_client_certificate(CA)["key"]}, "`tls.key` is not the private key"),
    (VALID | {"key": OTHER_TYPE_KEY}, "`tls.key` is not the private key"),
    (VALID | {"key": ENCRYPTED_KEY}, "`tls.key` must be an unencrypted private key"),
    (VALID | {"key": "é\0"}, "`tls.key` must be an unencrypted private key"),
    (VALID | {"certificate": VALID["key"]}, "`tls.certificate` must be one or more certificates"),
    (issue_client_certificate(CA, days=(-2, -1)), "`tls.certificate` expired on"),
    (issue_client_certificate(CA, days=(1, 2)), "`tls.certificate` is not valid until"),
    ({"ca": get_ca_pem(CA)[:200]}, "`tls.ca` must be one or more certificates"),
    ({"ca": issue_client_certificate(CA, days=(-2, -1))["certificate"]}, "`tls.ca` expired on"),
]


@pytest.mark.parametrize(("members", "expected"), INVALID_SETTINGS, ids=range(len(INVALID_SETTINGS)))
def test_settings_that_cannot_work_are_rejected_by_member(members, expected):
    with pytest.raises(RequestError) as raised:
        tls.check_tls(TlsSettings(**members), datetime.now(UTC))
    assert raised.value.message.startswith(expected)
    assert "BEGIN" not in raised.value.message


@pytest.mark.parametrize("key_size", [1024, 2048])
def test_an_rsa_key_needs_2048_bits(key_size):
    key, name = rsa.generate_private_key(65537, key_size), x509.Name.from_rfc4514_string("CN=client")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
    settings = TlsSettings(certificate, encode_key(key, serialization.NoEncryption()))
    if key_size == 2048:
        assert tls.check_tls(settings, now) == settings
    else:
        with pytest.raises(RequestError, match="too small"):
            tls.check_tls(settings, now)


def test_a_key_over_the_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(tls, "MAX_KEY_BITS", 2047)  # generating a key over the real limit takes seconds
    key = encode_key(rsa.generate_private_key(65537, 2048), serialization.NoEncryption())
    with pytest.raises(RequestError, match="at most 2,047 bits"):
        tls.check_tls(TlsSettings(VALID["certificate"], key), datetime.now(UTC))


def test_a_certificate_that_expires_in_the_year_zero_is_rejected():
    encoded = ssl.PEM_cert_to_DER_cert(get_ca_pem(CA))
    assert b"30000101000000Z" in encoded
    ca = ssl.DER_cert_to_PEM_cert(encoded.replace(b"30000101000000Z", b"00000101000000Z"))
    with pytest.raises(RequestError, match="must be one or more certificates"):
        tls.check_tls(TlsSettings(ca=ca), datetime.now(UTC))


def test_a_private_key_among_the_certificates_is_dropped():
    combined = VALID["key"] + VALID["certificate"]
    now = datetime.now(UTC) + timedelta(days=1)
    checked = tls.check_tls(TlsSettings(combined, combined, VALID["key"] + get_ca_pem(CA)), now)
    assert (checked.certificate, checked.ca) == (VALID["certificate"], get_ca_pem(CA))
    assert tls.check_tls(TlsSettings(), now) is None


def test_an_endpoint_context_trusts_a_system_ca_that_is_only_in_the_bundle(tmp_path, monkeypatch):
    CA.cert_pem.write_to_path(tmp_path / "bundle.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "bundle.pem"))
    monkeypatch.setattr(tls, "_inspect_default_context", tls._inspect_default_context.__wrapped__)
    context, default_context = tls.create_endpoint_context(TlsSettings(**VALID)), create_client_context()
    assert context.get_ca_certs() == default_context.get_ca_certs() != []
    for name in "verify_mode", "verify_flags", "check_hostname", "minimum_version", "options":
        assert getattr(context, name) == getattr(default_context, name)
