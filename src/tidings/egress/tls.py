"""Validates an endpoint's `tls` settings, and loads them into a TLS context."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from tidings.core.errors import RequestError
from tidings.core.receiver_auth import TlsSettings
from tidings.core.tls import create_client_context

# Signing during a TLS handshake blocks the sender's event loop, so a larger key would delay every tenant.
MAX_KEY_BITS = 4096
MAX_CLOCK_SKEW = timedelta(minutes=5)  # how far in the future a certificate's validity period may start

_INVALID_KEY_MESSAGE = "`tls.key` must be an unencrypted private key in PEM format."
_LOAD_ERROR_MESSAGES = {  # keyed by `ssl.SSLError.reason`
    **dict.fromkeys(
        ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL"),
        "`tls.certificate` has a key that is too small. An RSA key needs at least 2,048 bits.",
    ),
    "CA_MD_TOO_WEAK": "`tls.certificate` is signed with a weak digest, such as SHA-1.",
}


def check_tls(tls: TlsSettings, now: datetime) -> TlsSettings | None:
    """Return `tls` in canonical form, or None if it is empty. Raises RequestError if it is invalid at `now`.

    The result's `certificate` and `ca` contain only certificates, even if the input also had a private key.
    """
    certificate = ca = None
    if bool(tls.certificate) != bool(tls.key):
        raise _create_tls_error("`tls.certificate` and `tls.key` must be set together.")
    if tls.certificate and tls.key:
        chain = parse_certificates(tls.certificate, "certificate")
        _check_validity_period(chain[0], "certificate", now)
        certificate = _encode_certificates(chain)
        _check_key(chain[0], tls.key)
        _check_loadable(certificate, tls.key)
    if tls.ca:
        authorities = parse_certificates(tls.ca, "ca")
        _check_validity_period(get_last_to_expire(authorities), "ca", now)
        ca = _encode_certificates(authorities)
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ca)
        except ssl.SSLError:
            raise _create_tls_error("`tls.ca` contains a malformed certificate.") from None
    return TlsSettings(certificate, tls.key, ca) if certificate or ca else None


def parse_certificates(pem: str, member: str) -> list[x509.Certificate]:
    """Return the certificates in `pem`. Raises RequestError, naming `member`, if one is malformed."""
    with suppress(ValueError, TypeError, x509.InvalidVersion):
        certificates = x509.load_pem_x509_certificates(pem.encode())
        for certificate in certificates:  # these fields are parsed lazily
            _ = (
                certificate.subject.rfc4514_string(),
                certificate.not_valid_before_utc,
                certificate.not_valid_after_utc,
            )
        return certificates
    raise _create_tls_error(f"`tls.{member}` must be one or more certificates in PEM format.")


def get_last_to_expire(certificates: list[x509.Certificate]) -> x509.Certificate:
    return max(certificates, key=lambda certificate: certificate.not_valid_after_utc)


def create_endpoint_context(tls: TlsSettings) -> ssl.SSLContext:
    """Return a context that presents `tls.certificate`, and trusts `tls.ca` and the system's CAs."""
    default_context, ca_directory, other_cas = _inspect_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags = default_context.verify_flags
    if ca_directory:
        context.load_verify_locations(capath=ca_directory)
    for certificates in other_cas, tls.ca:
        if certificates:
            context.load_verify_locations(cadata=certificates)
    if tls.certificate and tls.key:
        _load_client_certificate(context, tls.certificate, tls.key)
        context.post_handshake_auth = True  # IIS and Apache may request the certificate after the handshake
    return context


@cache
def _inspect_default_context() -> tuple[ssl.SSLContext, str | None, bytes]:
    """Return a default context, the system's CA directory, and the DER of the CAs that the directory lacks.

    Loading the system's CA bundle costs 1 MB and over 20 ms for each context. OpenSSL loads a directory's
    certificates only on demand, and on most systems the directory has every certificate of the bundle.
    """
    context, directory = create_client_context(), ssl.get_default_verify_paths().capath
    certificates = set(context.get_ca_certs(binary_form=True))
    for file in Path(directory).glob("*.[0-9]") if directory else ():
        with suppress(OSError, ValueError):
            certificates.discard(ssl.PEM_cert_to_DER_cert(file.read_text()))
    return context, directory, b"".join(certificates)


def _check_validity_period(certificate: x509.Certificate, member: str, now: datetime) -> None:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if end <= now:
        raise _create_tls_error(f"`tls.{member}` expired on {end:%Y-%m-%d at %H:%M} UTC.")
    if start > now + MAX_CLOCK_SKEW:
        raise _create_tls_error(f"`tls.{member}` is not valid until {start:%Y-%m-%d at %H:%M} UTC.")


def _check_key(certificate: x509.Certificate, key: str) -> None:
    try:
        # Only the public key is used. Validating a large RSA key would block the event loop for seconds.
        private_key = load_pem_private_key(key.encode(), None, unsafe_skip_rsa_key_validation=True)
        is_match = private_key.public_key() == certificate.public_key()
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise _create_tls_error(_INVALID_KEY_MESSAGE) from None
    if getattr(private_key, "key_size", 0) > MAX_KEY_BITS:  # an Ed25519 key has a fixed size
        raise _create_tls_error(f"`tls.key` must have at most {MAX_KEY_BITS:,} bits.")
    if not is_match:
        raise _create_tls_error(
            "`tls.key` is not the private key of the first certificate in `tls.certificate`."
        )


def _check_loadable(certificate: str, key: str) -> None:
    try:
        _load_client_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), certificate, key)
    except OSError as error:  # for a key in a pipe, `ssl` reports any error as ESPIPE
        reason = error.reason if isinstance(error, ssl.SSLError) else ""
        default_message = "`tls.certificate` and `tls.key` have a type or format that TLS cannot use."
        raise _create_tls_error(_LOAD_ERROR_MESSAGES.get(reason, default_message)) from None


def _load_client_certificate(context: ssl.SSLContext, certificate: str, key: str) -> None:
    with _open_pipe(certificate) as certificate_path, _open_pipe(key) as key_path:
        # Without `password`, OpenSSL would prompt on the terminal for an encrypted key.
        context.load_cert_chain(certificate_path, key_path, password=b"")


@contextmanager
def _open_pipe(text: str) -> Iterator[str]:
    """Yield the path of a pipe that contains `text`.

    `ssl` loads a private key only from a path, and the key must not be written to disk.
    """
    read_descriptor, write_descriptor = os.pipe()
    try:
        os.set_blocking(write_descriptor, False)  # raise BlockingIOError if `text` exceeds the capacity
        with os.fdopen(write_descriptor, "wb") as writer:
            writer.write(text.encode("ascii", "ignore"))
        yield f"/dev/fd/{read_descriptor}"
    finally:
        os.close(read_descriptor)


def _encode_certificates(certificates: list[x509.Certificate]) -> str:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates).decode()


def _create_tls_error(message: str) -> RequestError:
    return RequestError("INVALID_TLS", message)
