"""Declares routes as functions.

A function's type annotations define both its request validation and its entry in the OpenAPI document.
"""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, get_type_hints

import msgspec
import structlog
from aiohttp import web

from tidings.admission.body import MAX_BODY_BYTES, MAX_PUBLISH_BYTES
from tidings.admission.controller import AdmissionController
from tidings.api import authorization
from tidings.api.arguments import check_path_parameters, parse_body, parse_query
from tidings.api.responses import build_error_response, build_json_response, get_cached_json_response
from tidings.control import idempotency
from tidings.control.auth.authentication import authenticate
from tidings.control.auth.principals import Caller, KeyScope
from tidings.control.models import Empty
from tidings.core.errors import ConfigurationError, RequestError, UnavailableError
from tidings.kafka.publisher import Publisher
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import UNAVAILABLE_ERRORS
from tidings.telemetry import tracing

_NO_BODY = Empty | None  # the body type of a route that has no `body` parameter

type Handler = Callable[..., Awaitable[Any]]

log = structlog.get_logger()


@dataclass(frozen=True)
class Services:
    config_cache: ConfigCache
    publisher: Publisher
    admission: AdmissionController


@dataclass(frozen=True)
class Route:
    """An HTTP method and path, with its handler.

    The handler takes the `Caller`. It can also take `query`, `body`, `publisher` and the path parameters as
    keyword arguments. If `body` is annotated as `bytes`, the handler receives it unparsed.
    """

    method: str
    path: str
    handler: Handler
    status: int
    tag: str
    type_hints: dict[str, Any]
    bound_arguments: dict[str, Any]  # constant keyword arguments for the handler
    request_type: Any = None  # the body type for OpenAPI, if the handler takes an unparsed body
    response_type: Any = None  # the response type for OpenAPI, if the handler returns stored JSON
    creates_resource: bool = True  # if False, a POST takes no idempotency key
    requires_uuid_key: bool = False  # for OpenAPI only; the handler validates the key
    service_scope: KeyScope | None = None  # lets a service key with this scope call an `/admin` route
    skips_owner_check: bool = False  # True if the handler reads no tenant data, or checks access itself

    @cached_property
    def accepts_idempotency_key(self) -> bool:
        return self.method == "POST" and self.creates_resource

    @property
    def summary(self) -> str:
        return inspect.getdoc(self.handler) or ""

    @cached_property
    def path_parameters(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)

    @cached_property
    def is_publishing(self) -> bool:
        """True for the routes that publish records, which are the only ones that take an unparsed body."""
        return self.type_hints.get("body") is bytes

    @cached_property
    def is_admin_route(self) -> bool:
        return self.path.startswith("/admin/")


@dataclass
class Routes:
    """A decorator that registers handlers under one OpenAPI `tag`."""

    tag: str
    registered: list[Route] = field(default_factory=list)

    def __call__[H: Handler](
        self,
        request_line: str,
        status: int = 200,
        request_type: Any = None,
        response_type: Any = None,
        *,
        creates_resource: bool = True,
        requires_uuid_key: bool = False,
        service_scope: KeyScope | None = None,
        skips_owner_check: bool = False,
        **bound_arguments: Any,
    ) -> Callable[[H], H]:
        def register(handler: H) -> H:
            method, path = request_line.split()
            route = Route(
                method,
                path,
                handler,
                status,
                self.tag,
                get_type_hints(handler, include_extras=True),
                bound_arguments,
                request_type,
                response_type,
                creates_resource,
                requires_uuid_key,
                service_scope,
                skips_owner_check,
            )
            self.registered.append(route)
            return handler

        return register

    def register_for_accounts[H: Handler](
        self, request_line: str, status: int = 200, response_type: Any = None
    ) -> Callable[[H], H]:
        """Register a handler twice, replacing `*` in the path with `organizations` and with `enterprises`.

        The handler receives `owner_type`, which is "organization" or "enterprise".
        """

        def register(handler: H) -> H:
            for owner_type in "organization", "enterprise":
                line = request_line.replace("*", f"{owner_type}s")
                self(line, status, response_type=response_type, owner_type=owner_type)(handler)
            return handler

        return register


def create_request_handler(
    route: Route, services: Services, *, is_public: bool
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle_request(request: web.Request) -> web.StreamResponse:
        try:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            token = token.strip() if scheme.lower() == "bearer" else ""
            runtime = services.admission.create_authentication_runtime(token)
            principal = await authenticate(
                runtime, services.config_cache, token, allow_operator=not is_public
            )
            caller = services.admission.create_caller(request, principal)
            authorization.check_before_handler(
                caller, route.method, is_admin=route.is_admin_route, scope=route.service_scope
            )
            result = await _call_handler(route, request, services, caller)
            if not (route.is_admin_route or route.skips_owner_check):
                authorization.check_after_handler(caller)
            if route.is_publishing:
                return get_cached_json_response(request, result, route.status)
            return build_json_response(result, route.status)
        except RequestError as error:
            return build_error_response(error.status, error.code, error.message, error.index)
        except UnavailableError as error:
            return build_error_response(503, "UNAVAILABLE", str(error))
        except (ConfigurationError, *UNAVAILABLE_ERRORS) as error:
            log.warning("request failed", route=route.path, error=repr(error))
            return build_error_response(
                503, "UNAVAILABLE", "The service is temporarily unavailable. Try again shortly."
            )
        except Exception:
            log.exception("request failed", route=route.path)
            return build_error_response(500, "INTERNAL", "An internal error occurred.")

    return handle_request


async def _call_handler(route: Route, request: web.Request, services: Services, caller: Caller) -> object:
    """Parse `request`, call `route.handler`, and return the handler's result.

    If the handler raises `RequestError`, look up the stored response for the caller's idempotency key. Return
    that response, or re-raise if there is none. A handler that takes an unparsed body implements idempotency
    itself.
    """
    arguments: dict[str, Any] = {}
    if route.path_parameters:
        check_path_parameters(request.method, request.match_info)
        arguments |= request.match_info
    if "query" in route.type_hints:
        arguments["query"] = parse_query(request.query, route.type_hints["query"])
    elif "?" in request.raw_path:
        parse_query(request.query)  # rejects every parameter
    if route.accepts_idempotency_key:
        caller.idempotency_key = idempotency.parse_key(request.headers.get("Idempotency-Key", ""))
    dependencies = {"publisher": services.publisher} if "publisher" in route.type_hints else {}
    if route.is_publishing:
        if tracing.tracer:
            # Repeated `traceparent` headers are joined into an invalid value, which the handler ignores.
            arguments["traceparent"] = ",".join(request.headers.getall(tracing.TRACEPARENT_HEADER, ()))
        async with services.admission.read_body(request, caller, MAX_PUBLISH_BYTES) as body:
            return await route.handler(
                caller, **route.bound_arguments, **dependencies, **arguments, body=body
            )
    async with services.admission.read_body(request, caller, MAX_BODY_BYTES) as body:
        if "body" in route.type_hints:
            arguments["body"] = parse_body(body, route.type_hints["body"])
        else:
            parse_body(body, _NO_BODY)
        if caller.idempotency_key:
            # Include `policy_id`, so that an API key cannot read a response stored for another policy.
            request_identity = [route.path, arguments, caller.policy_id]
            caller.request_hash = sha256(msgspec.json.encode(request_identity, order="sorted")).digest()
        try:
            return await route.handler(caller, **route.bound_arguments, **dependencies, **arguments)
        except RequestError:
            if (response := await idempotency.get_stored_response(caller)) is None:
                raise
            return msgspec.Raw(response)
