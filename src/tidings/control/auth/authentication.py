"""Authenticates a bearer token: the operator token, an API key, or a session's token."""

import hmac
from functools import lru_cache

from tidings.control.auth import session_queries, sessions
from tidings.control.auth.principals import (
    KEY_PREFIX,
    OPERATOR,
    Operator,
    Principal,
    get_current_config,
    hash_token,
    is_allowed,
)
from tidings.core.config import InstallationKey
from tidings.core.errors import UnauthenticatedError
from tidings.runtime import Runtime
from tidings.storage.config_cache import ConfigCache

_hash_operator_token = lru_cache(maxsize=1)(hash_token)


async def authenticate(
    runtime: Runtime, config_cache: ConfigCache, token: str, *, allow_operator: bool
) -> Principal:
    """Return the principal of the bearer `token`. Raises UnauthenticatedError if `token` is invalid.

    If `allow_operator` is False, an operator's token raises the same error as an invalid one.
    """
    token_hash = hash_token(token)
    if allow_operator and hmac.compare_digest(
        token_hash, _hash_operator_token(runtime.settings.require_operator_token())
    ):
        return OPERATOR
    principal = await _find_stored_principal(runtime, config_cache, token, token_hash)
    if principal and is_allowed(principal, allow_operator=allow_operator):
        return principal
    if not allow_operator:
        raise UnauthenticatedError(
            "UNAUTHENTICATED",
            "The bearer token is missing, wrong, revoked or expired. "
            "This address accepts no operator token, key or session: use the private address for those.",
        )
    raise UnauthenticatedError("UNAUTHENTICATED", "The bearer token is missing, wrong, revoked or expired.")


async def _find_stored_principal(
    runtime: Runtime, config_cache: ConfigCache, token: str, token_hash: bytes
) -> Principal | None:
    if token.startswith(KEY_PREFIX) and (
        key := (await get_current_config(config_cache)).api_keys.get(token_hash)
    ):
        if isinstance(key, InstallationKey) and "operator" in key.scopes:
            return Operator(key.name or key.id, key.id)
        return key
    if token.startswith(sessions.SESSION_PREFIX) and (
        session := await session_queries.get_session_by_token(
            runtime.pool, sessions.hash_session_token(runtime, token)
        )
    ):
        return sessions.get_session_principal(session)
    return None
