"""Converts the form fields of `auth` and `tls` to request members.

The form never shows a password, a client secret or a private key. A member is therefore omitted if its secret
fields are empty and its other fields are unchanged. An omitted member keeps its saved value.
"""

from collections.abc import Mapping
from typing import Any

from tidings.control.endpoints.credential_views import AuthSummary, TlsSummary
from tidings.core.errors import RequestError


def read_auth(form: Mapping[str, str], saved: AuthSummary | None) -> dict[str, Any]:
    """Return `{"auth": …}`, or an empty dict to keep `saved`."""
    match form.get("auth.type", ""):
        case "basic":
            username, password = form.get("auth.username", ""), form.get("auth.password", "")
            if saved and saved.type == "basic" and not (username or password):
                return {}
            return {"auth": {"type": "basic", "username": username, "password": password}}
        case "oauth2":
            return _read_oauth2(form, saved)
    return {"auth": None}


def _read_oauth2(form: Mapping[str, str], saved: AuthSummary | None) -> dict[str, Any]:
    token_url, client_id, scope, audience, client_secret = (
        form.get(f"auth.{name}", "").strip() or None
        for name in ("token_url", "client_id", "scope", "audience", "client_secret")
    )
    if not client_secret and saved == AuthSummary("oauth2", token_url, client_id, scope, audience):
        return {}
    if not (token_url and client_id and client_secret):
        raise RequestError(
            "INVALID_AUTH",
            "To set or change OAuth, enter the token URL, the client ID and the client secret.",
        )
    members = {"tokenUrl": token_url, "clientId": client_id, "clientSecret": client_secret}
    return {"auth": {"type": "oauth2", **members, "scope": scope, "audience": audience}}


def read_tls(form: Mapping[str, str], saved: TlsSummary | None) -> dict[str, Any]:
    """Return `{"tls": …}`, or an empty dict to keep `saved`."""
    tls = {name: form.get(f"tls.{name}", "").strip() or None for name in ("certificate", "key", "ca")}
    if saved and not (tls["certificate"] or tls["key"] or form.get("tls.remove", "")):
        if (tls["ca"] or "").split() == (saved.ca or "").split():  # a browser submits CRLF line endings
            return {}
        if saved.expires_at:
            raise RequestError(
                "INVALID_TLS",
                "To change the certificate authority, enter the client certificate and its key again.",
            )
    return {"tls": tls}
