"""Verification of a receiver's certificate."""

import ssl
from functools import cached_property
from typing import Any

from tidings.core.errors import ConfigurationError
from tidings.core.receiver_auth import TlsSettings
from tidings.core.tls import create_client_context
from tidings.egress.errors import HOSTNAME_MISMATCH, ReceiverError
from tidings.egress.tls import create_endpoint_context
from tidings.egress.tls_sessions import SessionCache


class CertificateVerifier:
    """Trusts the system's CAs and those in `ca_file`. `tls` adds one endpoint's CAs and client certificate.

    Unlike browsers and curl, OpenSSL rejects a wildcard certificate if the host name contains an underscore.
    For such a host name, this class uses OpenSSL only for the chain, and `verify_hostname` checks the name.
    """

    def __init__(self, ca_file: str | None, tls: TlsSettings | None = None) -> None:
        self._ca_file, self._tls = ca_file, tls
        self.sessions = SessionCache()
        # An error in `ca_file` must stop start-up. An error in `tls` must fail only the endpoint's attempts.
        if tls is None:
            self._context = self._create_context()

    def get_context(self, host: str) -> ssl.SSLContext:
        """Return the TLS context for `host`. Call `verify_hostname` before sending any data."""
        return self._chain_only_context if "_" in host else self._context

    def verify_hostname(self, host: str, ssl_object: ssl.SSLObject) -> None:
        if not ssl_object.context.check_hostname and not _matches_host(ssl_object.getpeercert() or {}, host):
            raise ReceiverError(HOSTNAME_MISMATCH)

    @cached_property
    def _context(self) -> ssl.SSLContext:
        return self._create_context()

    @cached_property
    def _chain_only_context(self) -> ssl.SSLContext:
        context = self._create_context()
        context.check_hostname = False
        return context

    def _create_context(self) -> ssl.SSLContext:
        context = create_endpoint_context(self._tls) if self._tls else create_client_context()
        self.sessions.attach(context)
        context.set_alpn_protocols(["http/1.1"])
        if self._ca_file:
            try:
                context.load_verify_locations(self._ca_file)
            except OSError:
                raise ConfigurationError(
                    f"TIDINGS_CA_FILE contains no readable PEM certificate: {self._ca_file}"
                ) from None
        return context


def _matches_host(certificate: dict[str, Any], host: str) -> bool:
    """Return True if `certificate` is valid for `host`.

    As in OpenSSL, the common name applies only if there are no DNS names, and `*.com` matches nothing.
    """
    names = [value for name_type, value in certificate.get("subjectAltName", ()) if name_type == "DNS"] or [
        value
        for attributes in certificate["subject"]
        for name_type, value in attributes
        if name_type == "commonName"
    ]
    parent_domain = host.partition(".")[2]
    accepted_names = {host, f"*.{parent_domain}"} if "." in parent_domain else {host}
    return any(name.isascii() and name.lower() in accepted_names for name in names)
