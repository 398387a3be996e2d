"""Checks an endpoint's state and connectivity.

The DNS, address, connection and TLS checks run from this host. No HTTP request is sent to the endpoint. If
the endpoint uses OAuth, the check fetches a token and discards it.
"""

from collections.abc import AsyncIterator, Iterator
from time import monotonic

from msgspec.structs import replace

from tidings.control.doctor import rules
from tidings.control.doctor.results import Check, Finding, summarize_findings
from tidings.control.endpoints.credential_views import summarize_tls
from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.encryption import Keyring
from tidings.core.errors import ConfigurationError, NotFoundError, UnavailableError
from tidings.core.receiver_auth import OAuth2Auth, TlsSettings
from tidings.egress.certificates import CertificateVerifier
from tidings.egress.client import Client, SendResult
from tidings.egress.oauth import TOKEN_TIMEOUT_SECONDS, TokenSource
from tidings.kinds.registry import KINDS
from tidings.settings import Settings
from tidings.storage import config_cache, schema
from tidings.storage.pool import open_pool

EXPIRY_WARNING_MS = 30 * clock.DAY_MS

_FIXES = {
    "dns": "Correct the URL's host name or its DNS record, or else this host's resolver.",
    "address": "Point the host name at a public address, or list its host:port in TIDINGS_EGRESS_EXEMPT.",
    "connection": "Start the receiver, and allow the connection in any firewall or TIDINGS_EGRESS_PROXY.",
    "tls": "Serve a valid certificate chain for the host name, or add its CA to `tls.ca` or TIDINGS_CA_FILE.",
}


async def run_endpoint_checks(settings: Settings, endpoint_id: str) -> list[Check]:
    async with open_pool(settings) as db:
        await schema.require_migrated(db)
        config = await config_cache.load_config(db, settings.brand, ["endpoints", "origins", "pauses"])
    matches = [endpoint for endpoint in config.endpoints.values() if endpoint.id == endpoint_id]
    if not matches:
        raise NotFoundError("endpoint")
    checks = []
    async with Client(settings) as client:
        for endpoint in matches:  # an imported id is unique only within its owner
            owner_prefix = f"{endpoint.owner}: " if matches[1:] else ""
            async for check in _check_connectivity(settings, client, endpoint):
                checks.append(replace(check, detail=owner_prefix + check.detail))
            checks.append(
                summarize_findings(
                    "state",
                    _check_endpoint_state(endpoint, config, owner_prefix),
                    f"{owner_prefix}The endpoint is enabled.",
                )
            )
    return checks


async def _check_connectivity(settings: Settings, client: Client, endpoint: Endpoint) -> AsyncIterator[Check]:
    auth = tls = None
    try:
        credentials = Keyring(settings.decode_master_keys()).decrypt_endpoint_credentials(endpoint)
        auth, tls = credentials.auth, credentials.tls
    except ConfigurationError:
        detail = "The credentials cannot be decrypted, so any `auth` or `tls` is ignored."
        yield Check("credentials", "warn", detail, "Set TIDINGS_MASTER_KEY to the installation's key.")
    verifier = client.create_verifier(tls) if tls else None
    for step in await client.diagnose_connection(endpoint.url, verifier=verifier):
        yield Check(
            step.name, "ok" if step.ok else "fail", step.detail, None if step.ok else _FIXES[step.name]
        )
    if tls:
        for check in _check_expiry(tls, clock.get_time_ms()):
            yield check
    if isinstance(auth, OAuth2Auth):
        yield await _check_token(client, auth, verifier)


def _check_expiry(tls: TlsSettings, now: int) -> Iterator[Check]:
    summary = summarize_tls(tls)
    for name, expires_at in ("certificate", summary.expires_at), ("ca", summary.ca_expires_at):
        if expires_at is None:
            continue
        fix = f"Save a renewed `tls.{name}`."
        if expires_at <= clock.format_rfc3339(now):
            yield Check(name, "fail", f"`tls.{name}` expired at {expires_at}.", fix)
        elif expires_at <= clock.format_rfc3339(now + EXPIRY_WARNING_MS):
            yield Check(name, "warn", f"`tls.{name}` expires soon, at {expires_at}.", fix)
        else:
            yield Check(name, "ok", f"`tls.{name}` expires at {expires_at}.")


async def _check_token(client: Client, auth: OAuth2Auth, verifier: CertificateVerifier | None) -> Check:
    fix = "Correct the endpoint's `auth`, or make its token server reachable."
    try:
        result = await TokenSource(client, auth, verifier).get_token(monotonic() + 3 * TOKEN_TIMEOUT_SECONDS)
    except UnavailableError as error:
        return Check("oauth", "fail", str(error), fix)
    if isinstance(result, SendResult):
        return Check("oauth", "fail", result.error or "", fix)
    return Check("oauth", "ok", "The token server issues a token.")


def _check_endpoint_state(endpoint: Endpoint, config: Config, owner_prefix: str) -> Iterator[Finding]:
    if not endpoint.enabled:
        yield Finding("warn", f"{owner_prefix}The endpoint is disabled.", "Its owner can enable it.")
    if not KINDS[endpoint.kind].is_approved(endpoint, config):
        yield Finding(
            "warn",
            f"{owner_prefix}{endpoint.origin} awaits approval.",
            "POST the origin to /admin/v1/origins.",
        )
    if endpoint.lost_credentials:
        yield rules.describe_held_endpoint(endpoint.id, endpoint.owner, endpoint.lost_credentials)
    if endpoint.paused:
        yield Finding(
            "warn", f"{owner_prefix}The tenant has paused the endpoint.", "POST to /v1/endpoints/{id}/resume."
        )
    elif config.is_paused_by_operator(endpoint):
        yield Finding(
            "warn",
            f"{owner_prefix}The operator has paused the endpoint.",
            "Run `tidings resume` for the scope that `tidings status` shows.",
        )
