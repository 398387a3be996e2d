"""Applies the rate limit, the connection quota and the body budget to a request's caller."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import Any, cast
from weakref import WeakValueDictionary

from aiohttp import web

from tidings.admission.body import BodyBudget
from tidings.admission.rate_limit import RateLimiter
from tidings.control.auth.principals import Caller, Portal, Principal, User, get_actor
from tidings.core.config import ApiKey, InstallationKey, format_owner
from tidings.kinds.audit.record import Actor
from tidings.runtime import Runtime
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import Pool
from tidings.storage.pool_quota import limit_pool

# An `api` process has a pool of 10 database connections. The two limits below cap how many of them one client
# uses at once. Additional requests wait on the client's semaphore, so they do not queue for the pool or the
# configuration lock. A request holds no connection while it waits for the configuration cache.
MAX_CLIENT_CONNECTIONS = 2
MAX_ADMIN_CLIENT_CONNECTIONS = 5  # for the operator, and for each service key
OPERATOR_CLIENT_ID = "operator"
SERVICE_CLIENT_PREFIX = "service:"
# The `Retry-After` value of a 429 or 503 response. A rate limit bucket gains at least one token in this time.
RETRY_AFTER_SECONDS = 1


def get_client_id(principal: Principal) -> str:
    """Return the id under which the connections and body bytes of `principal` are counted.

    All API keys of a project share one id. The project's portal sessions share a second id.
    """
    if isinstance(principal, ApiKey):
        return format_owner("project", principal.project_id)
    if isinstance(principal, Portal):
        return f"portal:{principal.project_id}"
    if isinstance(principal, InstallationKey):
        return f"{SERVICE_CLIENT_PREFIX}{principal.id}"
    return f"user:{principal.id}" if isinstance(principal, User) else OPERATOR_CLIENT_ID


def add_retry_after(response: web.Response) -> None:
    if response.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)


class _RequestRuntime:
    """A proxy for the process's `Runtime`. It replaces `pool` and `actor`, and shares everything else.

    `pool` and `actor` are created on first use, because a publish request with an API key needs neither.
    """

    def __init__(
        self,
        runtime: Runtime,
        create_pool: Callable[[str], Pool],
        client_id: str,
        principal: Principal | None,
    ) -> None:
        self._runtime, self._create_pool = runtime, create_pool
        self._client_id, self._principal = client_id, principal

    @cached_property
    def pool(self) -> Pool:
        return self._create_pool(self._client_id)

    @cached_property
    def actor(self) -> Actor:
        return Actor.for_system() if self._principal is None else get_actor(self._principal)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)


class AdmissionController:
    def __init__(
        self, runtime: Runtime, config_cache: ConfigCache, rate_limiter: RateLimiter | None = None
    ) -> None:
        self._runtime, self._config_cache = runtime, config_cache
        self._rate_limiter = rate_limiter or RateLimiter()
        self._body_budget = BodyBudget()
        # Weak values: a client's semaphore is freed when its last request ends.
        self._semaphores = WeakValueDictionary[str, asyncio.Semaphore]()

    def create_authentication_runtime(self, token: str) -> Runtime:
        """Return a `Runtime` for looking up a session. `token` is a bearer token or a cookie.

        The connection quota is keyed by `token`, because the client is not yet known.
        """
        return self._create_runtime(f"token:{token}", None)

    def create_caller(self, request: web.Request, principal: Principal) -> Caller:
        """Return a `Caller` with the connection quota of `principal`.

        `Caller.require_owner` also applies the rate limit. GET requests, operators and service keys are
        exempt from it.
        """
        runtime = self._create_runtime(get_client_id(principal), principal)
        caller = Caller(runtime, self._config_cache, principal)
        if request.method != "GET" and not caller.is_privileged:
            caller.check_rate_limit = self._rate_limiter.consume_token
        return caller

    def read_body(
        self, request: web.Request, caller: Caller, max_bytes: int
    ) -> AbstractAsyncContextManager[bytes]:
        return self._body_budget.read_body(request, get_client_id(caller.principal), max_bytes)

    def _create_runtime(self, client_id: str, principal: Principal | None) -> Runtime:
        return cast("Runtime", _RequestRuntime(self._runtime, self._create_pool, client_id, principal))

    def _create_pool(self, client_id: str) -> Pool:
        if (semaphore := self._semaphores.get(client_id)) is None:
            is_privileged = client_id == OPERATOR_CLIENT_ID or client_id.startswith(SERVICE_CLIENT_PREFIX)
            limit = MAX_ADMIN_CLIENT_CONNECTIONS if is_privileged else MAX_CLIENT_CONNECTIONS
            semaphore = self._semaphores[client_id] = asyncio.Semaphore(limit)
        return limit_pool(self._runtime.pool, semaphore)
