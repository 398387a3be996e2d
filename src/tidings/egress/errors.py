"""Errors that end a request without an HTTP status, and their descriptions.

A description never includes a library exception's message, which may quote a URL or response bytes.
"""

import os
import ssl
from enum import IntEnum


class Phase(IntEnum):
    DNS = 1
    ADDRESS = 2
    CONNECTION = 3
    TLS = 4
    RESPONSE = 5


class RequestTrace:
    """The phase that a request has reached, and the IP address that it is using."""

    phase = Phase.DNS
    peer: str | None = None
    connect_seconds = 0.0  # time spent opening a connection, including DNS; 0 if none was opened

    def enter_phase(self, phase: Phase, peer: str | None = None) -> None:
        self.phase, self.peer = phase, peer


class ReceiverError(Exception):
    """A failure attributed to the receiver. The message is a phrase that is safe to store."""


class PrivateAddressError(ReceiverError):
    """The host resolves to an IP address that is not public."""


class HandshakeRejectedError(ReceiverError):
    """A TLS 1.3 server rejected the handshake after the client had completed its side of the handshake."""


class UploadTimeoutError(TimeoutError):
    """The receiver responded, but it was still reading the request body at the deadline."""


_PHASE_DESCRIPTIONS = {
    Phase.DNS: "looking up the name in DNS",
    Phase.ADDRESS: "checking the address",
    Phase.CONNECTION: "connecting",
    Phase.TLS: "in the TLS handshake",
    Phase.RESPONSE: "waiting for the response headers",
}

_UNKNOWN_ISSUER = "the certificate's issuer is unknown, or an intermediate certificate is missing"
HOSTNAME_MISMATCH = "the certificate is for another host name"
_CERTIFICATE_CAUSES = {  # by OpenSSL's X509_V_ERR code
    9: "the certificate is not valid yet",
    10: "the certificate has expired",
    18: "the certificate is self-signed",
    19: "the certificate's authority is not trusted",
    20: _UNKNOWN_ISSUER,
    21: _UNKNOWN_ISSUER,
    62: HOSTNAME_MISMATCH,
    64: HOSTNAME_MISMATCH,
}

CLOSED_AFTER_HANDSHAKE = "the connection was closed; the server may require a client certificate"
_NEGOTIATION_CAUSES = "share no cipher suite or TLS version with us, or require a client certificate"
_NO_SHARED_VERSION = "the receiver shares no TLS version with us (TLS 1.2 or later is required)"
_NO_SHARED_CIPHER = "the receiver shares no cipher suite with us"
_CERTIFICATE_ALERTS = {"TLSV13_ALERT_CERTIFICATE_REQUIRED", "SSLV3_ALERT_BAD_CERTIFICATE"}
_CLIENT_CERTIFICATE_CAUSES = {
    "TLSV1_ALERT_UNKNOWN_CA": "the receiver does not trust the client certificate's issuer",
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": "the receiver rejected the client certificate as expired",
    "SSLV3_ALERT_CERTIFICATE_REVOKED": "the receiver rejected the client certificate as revoked",
    "SSLV3_ALERT_CERTIFICATE_UNKNOWN": "the receiver rejected the client certificate",
    "SSLV3_ALERT_UNSUPPORTED_CERTIFICATE": "the receiver rejected the client certificate's type or purpose",
}
_TLS_CAUSES = {  # keyed by `ssl.SSLError.reason`
    **dict.fromkeys(_CERTIFICATE_ALERTS, "the receiver requires a client certificate"),
    **_CLIENT_CERTIFICATE_CAUSES,
    "TLSV1_ALERT_PROTOCOL_VERSION": _NO_SHARED_VERSION,
    "UNSUPPORTED_PROTOCOL": _NO_SHARED_VERSION,
    "TLSV1_ALERT_INSUFFICIENT_SECURITY": _NO_SHARED_CIPHER,
    "WRONG_CIPHER_RETURNED": _NO_SHARED_CIPHER,
    "SSLV3_ALERT_HANDSHAKE_FAILURE": f"the receiver rejected it; it may {_NEGOTIATION_CAUSES}",
}


def is_certificate_alert(error: ssl.SSLError) -> bool:
    return error.reason in _CERTIFICATE_ALERTS or error.reason in _CLIENT_CERTIFICATE_CAUSES


def describe_error(error: Exception, phase: Phase) -> str:
    """Return the sentence that is stored with an attempt: the `phase` that failed, and the cause."""
    if isinstance(error, UploadTimeoutError):
        return "Timed out sending the request body: the receiver responded early and was still reading it."
    if isinstance(error, HandshakeRejectedError):
        phase = Phase.TLS
    if phase is Phase.TLS and isinstance(error, ConnectionError):  # many servers send no TLS alert
        cause = f"{describe_cause(error)}; the receiver may {_NEGOTIATION_CAUSES}"
        return f"Failed {_PHASE_DESCRIPTIONS[phase]}: {cause}."
    if isinstance(error, TimeoutError):
        return f"Timed out {_PHASE_DESCRIPTIONS[phase]}."
    return f"Failed {_PHASE_DESCRIPTIONS[phase]}: {describe_cause(error)}."


def describe_cause(error: Exception) -> str:
    """Return the cause of `error` as a lowercase phrase, for use within a sentence."""
    match error:
        case ReceiverError():
            return str(error)
        case TimeoutError():
            return "the operation timed out"
        case ssl.SSLCertVerificationError():
            return _CERTIFICATE_CAUSES.get(
                error.verify_code, f"the certificate failed verification ({error.verify_message})"
            )
        case ssl.SSLError(reason=reason) if reason in _TLS_CAUSES:
            return _TLS_CAUSES[reason]
        case ssl.SSLError():
            return f"TLS error ({(error.reason or 'unknown').lower().replace('_', ' ')})"
        case OSError(errno=int(error_number)):
            return os.strerror(error_number).lower()
        case OSError():
            return "the connection was closed"
        case _:
            return f"internal error ({type(error).__name__})"
