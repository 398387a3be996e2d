"""Builds the API view of an endpoint's `Credentials`. It omits passwords, secrets and private keys."""

from typing import Annotated, Any

from msgspec import Meta

from tidings.control.models import Response, format_time
from tidings.core import clock, ed25519
from tidings.core.config import Endpoint
from tidings.core.kind import get_signing_id
from tidings.core.receiver_auth import Auth, OAuth2Auth, TlsSettings
from tidings.core.signing import Credentials
from tidings.egress.tls import get_last_to_expire, parse_certificates


class AuthSummary(Response):
    """For the type `basic`, the other members are null, because a user name may be an API key."""

    type: Annotated[str, Meta(description="`basic` or `oauth2`.")]
    token_url: str | None
    client_id: str | None
    scope: str | None
    audience: str | None


class TlsSummary(Response):
    subject: Annotated[str | None, Meta(description="The client certificate's subject.")]
    expires_at: Annotated[str | None, Meta(description="When the client certificate expires.")]
    ca: str | None
    ca_expires_at: Annotated[str | None, Meta(description="When the last certificate in `ca` expires.")]


def get_credential_members(endpoint: Endpoint, credentials: Credentials) -> dict[str, Any]:
    has_public_key = endpoint.options.signature is not None
    old_secrets = credentials.list_active_replaced_secrets(clock.get_time_ms())
    return {
        "old_secrets_expire_at": [format_time(expires_at) for _, expires_at in old_secrets],
        "url": credentials.url,
        "header_names": sorted(credentials.headers),
        "auth": credentials.auth and _summarize_auth(credentials.auth),
        "tls": credentials.tls and summarize_tls(credentials.tls),
        "public_key": ed25519.derive_public_key(credentials.secret) if has_public_key else None,
        "signing_id": get_signing_id(endpoint) if has_public_key else None,
    }


def summarize_tls(tls: TlsSettings) -> TlsSummary:
    certificate = parse_certificates(tls.certificate, "certificate")[0] if tls.certificate else None
    authority = get_last_to_expire(parse_certificates(tls.ca, "ca")) if tls.ca else None
    expires_at, ca_expires_at = (
        format_time(int(item.not_valid_after_utc.timestamp()) * 1000) if item else None
        for item in (certificate, authority)
    )
    subject = certificate.subject.rfc4514_string() if certificate else None
    return TlsSummary(subject, expires_at, tls.ca, ca_expires_at)


def _summarize_auth(auth: Auth) -> AuthSummary:
    if isinstance(auth, OAuth2Auth):
        return AuthSummary("oauth2", auth.token_url, auth.client_id, auth.scope, auth.audience)
    return AuthSummary("basic", None, None, None, None)
