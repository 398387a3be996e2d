"""Client certificates, a server context that requires them, and a mock OAuth token server."""

import ssl
from datetime import UTC, datetime, timedelta

from aiohttp import web

CLIENT_SECRET = "client secret/+9f27c1"


def issue_client_certificate(ca, name="client.test", days=(-1, 365)):
    """Return the `certificate` and `key` members of `tls`. `days` is the validity period, relative to now."""
    not_before, not_after = (datetime.now(UTC) + timedelta(days=offset) for offset in days)
    leaf = ca.issue_cert(name, common_name=name, not_before=not_before, not_after=not_after)
    certificate = b"".join(pem.bytes() for pem in leaf.cert_chain_pems)
    return {"certificate": certificate.decode(), "key": leaf.private_key_pem.bytes().decode()}


def get_ca_pem(ca):
    return ca.cert_pem.bytes().decode()


def create_mutual_tls_context(server_ca, client_ca, host, verify_mode=ssl.CERT_REQUIRED):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_ca.issue_cert(host).configure_cert(context)
    client_ca.configure_trust(context)
    context.verify_mode = verify_mode
    return context


def build_oauth2(token_url, **members):
    return {
        "type": "oauth2",
        "tokenUrl": token_url,
        "clientId": "app",
        "clientSecret": CLIENT_SECRET,
    } | members


def create_token_server(receiver):
    """Return a MockEndpoint whose nth response has the token `access-token-<n>`."""
    server = receiver.create_endpoint()
    server.default_response = lambda _: web.json_response(
        {"access_token": f"access-token-{len(server.requests)}", "token_type": "Bearer", "expires_in": 3600}
    )
    return server
