"""The TLS context for every outgoing connection."""

import ssl


def create_client_context(ca_file: str | None = None) -> ssl.SSLContext:
    """Return a context that verifies the certificate chain and the host name.

    The context trusts only the CAs in `ca_file`, or the system's CAs if `ca_file` is None.
    Raises OSError if `ca_file` is unreadable or contains no PEM certificate.
    """
    context = ssl.create_default_context(cafile=ca_file)
    # Strict mode rejects a CA certificate without the keyUsage extension, which `openssl req -x509` omits.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
