"""Validates the members that are stored in an endpoint's encrypted `Credentials`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from tidings.core.errors import RequestError
from tidings.core.kind import Kind
from tidings.core.receiver_auth import Auth, BasicAuth, OAuth2Auth
from tidings.core.signing import Credentials
from tidings.egress.header_policy import check_headers
from tidings.egress.tls import check_tls
from tidings.egress.url_policy import Target, check_url
from tidings.runtime import Runtime

CREDENTIAL_MEMBERS = ("url", "headers", "auth", "tls")


def pop_credential_members(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove the CREDENTIAL_MEMBERS from `fields`, and return them by name."""
    return {name: fields.pop(name) for name in CREDENTIAL_MEMBERS if name in fields}


def apply_credential_members(
    runtime: Runtime, kind: Kind, members: Mapping[str, Any], saved: Credentials, saved_origin: str = ""
) -> tuple[Credentials, str]:
    """Return `saved` with `members` applied, and the resulting origin. An absent member keeps its value.

    Raises `RequestError` if a member is invalid. Also raises it if the URL's origin changes and `members`
    neither sets nor removes a write-only credential in `saved`.
    """
    credentials, origin = saved, saved_origin
    if "url" in members:
        target = _check_endpoint_url(runtime, kind, members["url"])
        credentials, origin = replace(credentials, url=target.url), target.origin
    if "headers" in members:
        credentials = replace(credentials, headers=check_headers(members["headers"] or {}))
    if "auth" in members:
        credentials = replace(credentials, auth=_check_auth(runtime, kind, members["auth"]))
    if "tls" in members:
        tls = members["tls"] and check_tls(members["tls"], datetime.now(UTC))
        credentials = replace(credentials, tls=tls)
    if origin != saved_origin:
        _require_resubmitted_credentials(saved, members)
    if credentials.auth and "authorization" in map(str.lower, credentials.headers):
        raise RequestError(
            "INVALID_AUTH", "`auth` sets the Authorization header, so `headers` must not contain that header."
        )
    return credentials, origin


def _check_endpoint_url(runtime: Runtime, kind: Kind, url: str) -> Target:
    return check_url(url, any_port=kind.allows_any_port, exempt=runtime.settings.egress_exempt)


def _check_auth(runtime: Runtime, kind: Kind, auth: Auth | None) -> Auth | None:
    match auth:
        case BasicAuth(username=username) if ":" in username:
            raise RequestError("INVALID_AUTH", "`auth.username` must not contain a colon.")
        case BasicAuth(username="", password=""):
            raise RequestError("INVALID_AUTH", "`auth.username` and `auth.password` must not both be empty.")
        case OAuth2Auth():
            try:
                return replace(auth, token_url=_check_endpoint_url(runtime, kind, auth.token_url).url)
            except RequestError as error:
                raise RequestError(error.code, f"`auth.tokenUrl` is invalid. {error.message}") from None
    return auth


def _require_resubmitted_credentials(saved: Credentials, members: Mapping[str, Any]) -> None:
    """Raise `RequestError` unless `members` sets or removes each write-only credential in `saved`.

    Without this check, a caller could obtain those credentials by pointing the URL at its own server.
    """
    if saved.headers and "headers" not in members:
        raise RequestError(
            "HEADERS_REQUIRED",
            "The URL has a new origin, or was lost in a restore. Set the headers again, or remove them.",
        )
    for member, value in ("auth", saved.auth), ("tls", saved.tls and saved.tls.key):
        if value and member not in members:
            raise RequestError(
                "CREDENTIALS_REQUIRED",
                f"The URL has a new origin, or was lost in a restore. Set `{member}` again, or remove it.",
            )
