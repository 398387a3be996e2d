"""Principals and their access checks. Another tenant's resource is reported as not found."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, assert_never

from tidings.control.auth import membership_queries
from tidings.core import clock
from tidings.core.config import ApiKey, Config, InstallationKey, format_owner, split_owner
from tidings.core.errors import ForbiddenError, NotFoundError, RequestError
from tidings.kinds.audit.record import Actor, Token
from tidings.runtime import Runtime
from tidings.storage import tenants
from tidings.storage.config_cache import ConfigCache

KEY_PREFIX = "tdk_"
MAX_SIGN_IN_AGE_MS = 15 * clock.MINUTE_MS
MANAGER_ROLES = ("owner", "admin")

KeyScope = Literal["webhooks:read", "webhooks:write", "events:write", "tenants:write"]
PORTAL_SCOPES = ("webhooks:read", "webhooks:write")


@dataclass(frozen=True)
class Operator:
    """The operator token, an operator key, or a session that one of them created."""

    name: str = "operator token"
    key_id: str | None = None


@dataclass(frozen=True)
class User:
    id: str
    authenticated_at: int


@dataclass(frozen=True)
class Portal:
    """A session with no user. It can access only the endpoints of `project_id` whose kind is in `kinds`."""

    session_id: str
    project_id: str
    kinds: tuple[str, ...]
    read_only: bool
    authenticated_at: int


# An `InstallationKey` principal is always a service key, because an operator key becomes an `Operator`.
Principal = Operator | User | ApiKey | InstallationKey | Portal
OPERATOR = Operator()


def get_actor(principal: Principal) -> Actor:
    if isinstance(principal, Operator):
        return Actor.for_operator(principal.name, principal.key_id)
    if isinstance(principal, Portal):
        return Actor("user", f"portal:{principal.session_id}", "Portal session")
    if isinstance(principal, InstallationKey):
        return Actor(
            "service_account", principal.id, principal.name, token=Token(principal.id, principal.name)
        )
    return Actor.for_user(principal.id) if isinstance(principal, User) else Actor.for_api_key(principal.id)


def is_allowed(principal: Principal, *, allow_operator: bool) -> bool:
    return allow_operator or not isinstance(principal, Operator)


def generate_token(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(32)


def hash_token(token: str) -> bytes:
    """Return the SHA-256 of `token`. A generated token has 256 random bits, so it needs no slow hash."""
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()


async def get_current_config(config_cache: ConfigCache) -> Config:
    return config_cache.get_config_if_valid() or await config_cache.wait_for_config(timeout=3)


@dataclass(slots=True)
class Caller:
    """One request's principal, with the dependencies that the functions of `tidings.control` need."""

    runtime: Runtime
    config_cache: ConfigCache
    principal: Principal
    idempotency_key: str | None = None
    request_hash: bytes = b""  # detects a different request with the same `idempotency_key`
    # The first owner that `require_owner` accepted. Idempotency keys and rate limits are tracked per owner.
    authorized_owner: str | None = None
    # `require_owner` calls this function with the first owner that passes the access check. The access check
    # comes first so that no tenant can exhaust another tenant's rate limit.
    check_rate_limit: Callable[[str], None] = lambda owner: None

    @property
    def is_operator(self) -> bool:
        return isinstance(self.principal, Operator)

    @property
    def is_privileged(self) -> bool:
        """True for an operator or a service key, which act on behalf of any tenant."""
        return isinstance(self.principal, (Operator, InstallationKey))

    @property
    def is_read_only(self) -> bool:
        return isinstance(self.principal, Portal) and self.principal.read_only

    async def get_config(self) -> Config:
        return await get_current_config(self.config_cache)

    @property
    def actor(self) -> Actor:
        return self.runtime.actor

    @property
    def policy_id(self) -> str | None:
        """The id of the policy that applies to a project key or a service key. None for other principals."""
        if isinstance(self.principal, InstallationKey):
            return "default"
        return self.principal.policy_id if isinstance(self.principal, ApiKey) else None

    async def list_managed_accounts(self) -> list[str] | None:
        """Return the accounts whose webhooks the caller manages. The operator gets None, meaning all."""
        principal = self.principal
        if isinstance(principal, User):
            return await membership_queries.list_memberships(self.runtime.pool, principal.id, MANAGER_ROLES)
        return None if isinstance(principal, Operator) else []

    def require_operator(self) -> None:
        if not self.is_operator:
            raise ForbiddenError("OPERATOR_ONLY", "This request needs the operator token or an operator key.")

    def require_scope(self, scope: KeyScope) -> None:
        """Raise `ForbiddenError` if the caller is a key that lacks `scope`."""
        if isinstance(self.principal, (ApiKey, InstallationKey)) and scope not in self.principal.scopes:
            raise ForbiddenError("SCOPE_REQUIRED", f"This key lacks the scope `{scope}`.")

    def require_write_access(self) -> None:
        if self.is_read_only:
            raise ForbiddenError(
                "READ_ONLY", "This session is read-only. Ask an administrator to make the change."
            )

    def require_recent_sign_in(self) -> None:
        principal = self.principal
        if (
            isinstance(principal, User | Portal)
            and clock.get_time_ms() - principal.authenticated_at >= MAX_SIGN_IN_AGE_MS
        ):
            raise ForbiddenError(
                "RECENT_SIGN_IN_REQUIRED", "Issuing a secret needs a sign-in under 15 minutes old."
            )

    def allows_kind(self, kind: str | None) -> bool:
        """Return False if the caller is a portal session whose kinds do not include `kind`."""
        return not isinstance(self.principal, Portal) or kind in self.principal.kinds

    async def require_project(self, project_id: str | None, scope: KeyScope, kind: str | None = None) -> str:
        """Call `require_owner` for the project, and return the owner string, such as `project:prj_1`.

        If the caller is a project's key or a portal session, `project_id` defaults to its project.
        """
        if isinstance(self.principal, ApiKey | Portal) and project_id is None:
            project_id = self.principal.project_id
        if project_id is None:
            raise RequestError("PROJECT_REQUIRED", "Name the project with `?projectId=`.")
        await self.require_owner(owner := format_owner("project", project_id), scope, kind=kind)
        return owner

    async def require_owner(
        self, owner: str, scope: KeyScope, roles: tuple[str, ...] = MANAGER_ROLES, *, kind: str | None = None
    ) -> None:
        """Authorize the caller for `owner`, or raise `NotFoundError` or `ForbiddenError`.

        - The operator needs no scope or role.
        - A project's key must belong to `owner` and have `scope`.
        - A service key must have `scope`, and `owner` must be a project.
        - A user must have one of `roles` in the owner's account.
        - A portal session must belong to `owner`, and must allow both `scope` and the endpoint kind `kind`.
          If `kind` is None, every portal session is refused.

        If `authorized_owner` is still None, this method also calls `check_rate_limit`.
        """
        await self._check_access(owner, scope, roles, kind)
        if self.authorized_owner is None:
            self.check_rate_limit(owner)
            self.authorized_owner = owner

    async def _check_access(
        self, owner: str, scope: KeyScope, roles: tuple[str, ...], kind: str | None
    ) -> None:
        pool, (owner_type, owner_id) = self.runtime.pool, split_owner(owner)
        match self.principal:
            case Operator():
                await tenants.get_owner_account(pool, owner)
            case InstallationKey():
                if owner_type != "project":
                    raise NotFoundError(owner_type)
                self.require_scope(scope)
                await tenants.get_owner_account(pool, owner)
            case ApiKey(project_id=project_id):
                if (owner_type, owner_id) != ("project", project_id):
                    raise NotFoundError(owner_type)
                self.require_scope(scope)
            case Portal(project_id=project_id):
                if (owner_type, owner_id) != ("project", project_id) or not self.allows_kind(kind):
                    raise NotFoundError(owner_type)
                if scope not in PORTAL_SCOPES:
                    raise ForbiddenError("SCOPE_REQUIRED", f"A portal session lacks the scope `{scope}`.")
                if scope != "webhooks:read":
                    self.require_write_access()
            case User(id=user_id):
                account = await tenants.get_owner_account(pool, owner)
                if (member := await tenants.get_row(pool, "members", owner=account, user_id=user_id)) is None:
                    raise NotFoundError(owner_type)
                if member["role"] not in roles:
                    raise ForbiddenError(
                        "ROLE_REQUIRED", f"This request needs one of the roles: {', '.join(roles)}."
                    )
            case _:
                assert_never(self.principal)
