"""Sessions. Each has a bearer token, and a one-time link that a browser exchanges for a cookie."""

import hmac
from collections.abc import Collection
from uuid import uuid4

import asyncpg

from tidings.control.auditing import AuditTarget, write_audit_entries
from tidings.control.auth import session_queries
from tidings.control.auth.principals import (
    OPERATOR,
    Operator,
    Portal,
    Principal,
    User,
    generate_token,
    hash_token,
    is_allowed,
)
from tidings.core import clock
from tidings.core.config import format_owner
from tidings.core.errors import NotFoundError, UnauthenticatedError
from tidings.kinds.audit.record import Resource
from tidings.runtime import Runtime
from tidings.storage.pool import Connection, transaction

SESSION_PREFIX = "tds_"
SESSION_TTL_MS = 8 * clock.HOUR_MS
LINK_TTL_MS = 5 * clock.MINUTE_MS


def hash_session_token(runtime: Runtime, token: str) -> bytes:
    """Return an HMAC of `token`. The HMAC key is derived from the operator token.

    Rotating the operator token therefore invalidates every session.
    """
    return hmac.digest(hash_token(runtime.settings.require_operator_token()), hash_token(token), "sha256")


def get_session_principal(session: asyncpg.Record) -> Principal:
    if session["project_id"] is not None:
        return Portal(
            str(session["id"]),
            session["project_id"],
            tuple(session["kinds"]),
            session["read_only"],
            session["authenticated_at"],
        )
    if session["user_id"] is not None:
        return User(session["user_id"], session["authenticated_at"])
    return Operator(session["issuer_name"] or OPERATOR.name, session["issuer_key_id"])


async def create_session(
    runtime: Runtime, user_id: str | None, authenticated_at: int | None, tx: Connection | None = None
) -> tuple[str, str]:
    """Create a session and its audit entry, and return the one-time dashboard link and the bearer token.

    If `user_id` is None, this creates an operator session that has the name of `runtime.actor`. If
    `authenticated_at` is None or in the future, the current time is used instead.
    """
    if tx is None:
        async with transaction(runtime.pool) as new_tx:
            return await create_session(runtime, user_id, authenticated_at, new_tx)
    now = clock.get_time_ms()
    details = {"session": "operator" if user_id is None else "user"}
    await write_audit_entries(tx, runtime.actor, "operator.sign_in", AuditTarget(user_id=user_id), details)
    authenticated_at = now if authenticated_at is None else min(authenticated_at, now)
    base_url = runtime.settings.operator_base_url if user_id is None else runtime.settings.base_url
    return await _insert_session(runtime, tx, base_url, user_id=user_id, authenticated_at=authenticated_at)


async def create_portal_session(
    runtime: Runtime, tx: Connection, project_id: str, kinds: list[str], *, read_only: bool
) -> tuple[str, str]:
    """Create a portal session and its audit entry, and return the one-time link and the bearer token."""
    session_id, rights = str(uuid4()), {"kinds": kinds, "read_only": read_only}
    target = AuditTarget(format_owner("project", project_id), Resource("session", f"portal:{session_id}"))
    await write_audit_entries(tx, runtime.actor, "operator.portal_link_create", target, rights)
    try:
        return await _insert_session(
            runtime,
            tx,
            runtime.settings.base_url,
            id=session_id,
            project_id=project_id,
            authenticated_at=clock.get_time_ms(),
            **rights,
        )
    except asyncpg.ForeignKeyViolationError:  # the project was erased after the access check
        raise NotFoundError("project") from None


async def _insert_session(
    runtime: Runtime, tx: Connection, base_url: str, **columns: object
) -> tuple[str, str]:
    issuer, token, link_token = runtime.actor, generate_token(SESSION_PREFIX), generate_token("")
    await session_queries.insert_session(
        tx,
        token_hash=hash_session_token(runtime, token),
        link_hash=hash_session_token(runtime, link_token),
        expires_at=clock.get_time_ms() + SESSION_TTL_MS,
        issuer_name=issuer.name,
        issuer_key_id=issuer.token and issuer.token.uid,
        **columns,
    )
    return f"{base_url}/dashboard/sign-in?token={link_token}", token


async def redeem_link(
    runtime: Runtime, link_token: str, replaced_cookies: Collection[str], *, allow_operator: bool
) -> tuple[str, Principal]:
    """Consume `link_token`. Return a new cookie for the link's session, and the session's principal.

    The new cookie overwrites `replaced_cookies` in the browser, so their sessions are deleted.
    If `link_token` is unknown, used, or older than `LINK_TTL_MS`, raises UnauthenticatedError and deletes
    nothing. If `allow_operator` is False, an operator's link raises the same error, and is not consumed.
    """
    cookie = generate_token("")
    hashes = hash_session_token(runtime, link_token), hash_session_token(runtime, cookie)
    async with transaction(runtime.pool) as tx:
        session = await session_queries.exchange_link(tx, *hashes, clock.get_time_ms() - LINK_TTL_MS)
        if session and is_allowed(principal := get_session_principal(session), allow_operator=allow_operator):
            await session_queries.delete_sessions(tx, _hash_cookies(runtime, replaced_cookies))
            return cookie, principal
        # Raise inside the transaction, to roll back `exchange_link`.
        if not allow_operator:
            raise UnauthenticatedError(
                "LINK_USED",
                "This link has been used, is over five minutes old, or is an operator's, which does not work "
                "at this address. Open the dashboard again for a new one.",
            )
        raise UnauthenticatedError(
            "LINK_USED",
            "This link has been used, or is over five minutes old. Open the dashboard again for a new one.",
        )


async def authenticate_cookies(
    runtime: Runtime, cookies: Collection[str], *, allow_operator: bool
) -> tuple[str, Principal]:
    """Return the first of `cookies` that has an active session, with the session's principal.

    If `allow_operator` is False, an operator's session is ignored.
    """
    for cookie in cookies:
        session = await session_queries.get_session_by_cookie(
            runtime.pool, hash_session_token(runtime, cookie)
        )
        if session and is_allowed(principal := get_session_principal(session), allow_operator=allow_operator):
            return cookie, principal
    raise UnauthenticatedError("UNAUTHENTICATED", "You're signed out. Open the dashboard from your account.")


async def end_sessions(runtime: Runtime, cookies: Collection[str]) -> None:
    await session_queries.delete_sessions(runtime.pool, _hash_cookies(runtime, cookies))


def _hash_cookies(runtime: Runtime, cookies: Collection[str]) -> list[bytes]:
    return [hash_session_token(runtime, cookie) for cookie in cookies]


def derive_csrf_token(cookie: str) -> str:
    """Derive the session's CSRF token from `cookie`. Another site cannot read `cookie`."""
    return hmac.digest(hash_token(cookie), cookie.encode(errors="surrogateescape"), "sha256").hex()
