"""The dashboard's routes, with authentication, CSRF checks, error pages and security headers."""

import hashlib
import hmac
import re
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from urllib.parse import parse_qsl, urlsplit

import jinja2
import structlog
from aiohttp import web
from multidict import MultiDict

from tidings.admission.controller import AdmissionController, add_retry_after
from tidings.control import idempotency
from tidings.control.auth import sessions
from tidings.control.auth.principals import Portal
from tidings.core.config import format_owner
from tidings.core.errors import (
    ConfigurationError,
    ForbiddenError,
    NotFoundError,
    RequestError,
    UnavailableError,
)
from tidings.core.records import is_id
from tidings.dashboard import access, cookies, endpoint_forms, formatting
from tidings.dashboard.context import Handler, Renderer, RequestContext, build_section_path, quote_segment
from tidings.dashboard.views import (
    deliveries,
    endpoints,
    event_types,
    home,
    operations_log,
    operator,
    preview,
    replays,
    sources,
)
from tidings.runtime import Runtime
from tidings.settings import Settings
from tidings.storage.pool import UNAVAILABLE_ERRORS

PATH_PREFIX = "/dashboard"
MAX_FORM_BYTES = 1024 * 1024
MAX_FORM_FIELDS = 10_000
PAGES = [
    page
    for pages in (
        home.pages,
        endpoints.pages,
        preview.pages,
        deliveries.pages,
        event_types.pages,
        operator.pages,
        operations_log.pages,
        replays.tenant_pages,
        replays.operator_pages,
        sources.pages,
    )
    for page in pages.registered
]
ASSET_CONTENT_TYPES = {"style.css": "text/css", "script.js": "text/javascript", "icon.svg": "image/svg+xml"}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors {frame_ancestors}"
)
PRINCIPAL = web.RequestKey[object]("principal")  # set once the request is authenticated
DEFAULT_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

RequestHandler = Callable[[web.Request], Awaitable[web.Response]]

log = structlog.get_logger()


def _create_renderer(settings: Settings, base_url: str, assets: dict[str, bytes]) -> Renderer:
    root = urlsplit(base_url).path + PATH_PREFIX
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tidings.dashboard"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(
        root=root,
        brand=settings.brand,
        assets={
            name: f"{root}/static/{name}?v={hashlib.sha256(body).hexdigest()[:12]}"
            for name, body in assets.items()
        },
        section_url=lambda owner, kind: root + build_section_path(owner, kind),
        new_uuid=uuid.uuid4,
        trigger_labels=formatting.TRIGGER_LABELS,
        format_labels=formatting.FORMAT_LABELS,
    )
    for function in (
        formatting.format_reason,
        formatting.format_http_status,
        formatting.render_inline_code,
        formatting.format_timestamp,
        formatting.format_duration,
        formatting.pluralize,
        quote_segment,
    ):
        templates.filters[function.__name__] = function
    return Renderer(root, templates)


class Dashboard:
    def __init__(self, runtime: Runtime, admission: AdmissionController, *, is_public: bool) -> None:
        """If `is_public`, omit the operator's pages, and refuse the operator's links and cookies."""
        self._runtime, self._admission, self._allow_operator = runtime, admission, not is_public
        self._base_url = runtime.settings.base_url if is_public else runtime.settings.operator_base_url
        self._assets = {
            name: (files("tidings.dashboard") / "static" / name).read_bytes() for name in ASSET_CONTENT_TYPES
        }
        self._renderer = _create_renderer(runtime.settings, self._base_url, self._assets)

    def build_routes(self) -> list[web.RouteDef]:
        handlers: list[tuple[str, str, RequestHandler]] = [
            ("GET", "/sign-in", self._sign_in),
            ("GET", "/static/{name}", self._serve_asset),
            *(
                (method, path, partial(self._serve_page, handler, path))
                for method, path, handler in PAGES
                if self._allow_operator or not access.is_operator_page(path)
            ),
            ("*", "/{rest:.*}", partial(self._serve_page, _raise_not_found, "/{rest}")),
        ]
        # An id may contain braces, which aiohttp's default parameter pattern does not match.
        # GET routes do not accept HEAD, so that a link scanner cannot consume a one-time sign-in link.
        return [
            web.route(
                method,
                PATH_PREFIX + re.sub(r"{(\w+)}", r"{\1:[^/]+}", path),
                partial(self._handle_request, request_handler),
                **({"allow_head": False} if method == "GET" else {}),
            )
            for method, path, request_handler in handlers
        ]

    async def _handle_request(self, request_handler: RequestHandler, request: web.Request) -> web.Response:
        try:
            response = await request_handler(request)
        except RequestError as error:
            response = self._render_error(error.status, formatting.format_error(error), error.code)
        except (UnavailableError, ConfigurationError, *UNAVAILABLE_ERRORS) as error:
            log.warning("page failed", error=repr(error))
            response = self._render_error(503, "The service is temporarily unavailable. Try again shortly.")
        except Exception:
            log.exception("page failed")
            response = self._render_error(500, "An internal error occurred.")
        add_retry_after(response)
        for name, value in DEFAULT_HEADERS.items():
            response.headers.setdefault(name, value)
        # Allow framing for portal sessions, and for unauthenticated responses such as the error page for a
        # sign-in link that was already used.
        is_embeddable = PRINCIPAL not in request or isinstance(request[PRINCIPAL], Portal)
        origins = self._runtime.settings.frame_ancestors if is_embeddable else ()
        response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY.format(
            frame_ancestors=" ".join(origins) or "'none'"
        )
        return response

    def _render_error(self, status: int, message: str, error_code: str = "") -> web.Response:
        return self._renderer.render(
            "error.html", status, code=status, message=message, error_code=error_code
        )

    async def _serve_asset(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in ASSET_CONTENT_TYPES:
            raise NotFoundError("file")
        headers = {"Cache-Control": "public, max-age=31536000, immutable"}  # the URL has a content hash
        return web.Response(body=self._assets[name], content_type=ASSET_CONTENT_TYPES[name], headers=headers)

    async def _sign_in(self, request: web.Request) -> web.Response:
        cookie, principal = await sessions.redeem_link(
            self._runtime,
            request.query.get("token", ""),
            cookies.list_session_cookies(request),
            allow_operator=self._allow_operator,
        )
        response = self._renderer.redirect("/")
        settings, path = self._runtime.settings, self._renderer.root
        is_https = self._base_url.startswith("https:")
        cookies.set_session_cookie(request, response, cookie, principal, settings, path, is_https=is_https)
        return response

    async def _serve_page(self, handler: Handler, path_pattern: str, request: web.Request) -> web.Response:
        session_cookies = cookies.list_session_cookies(request)
        cookie, principal = await sessions.authenticate_cookies(
            self._admission.create_authentication_runtime("".join(session_cookies)),
            session_cookies,
            allow_operator=self._allow_operator,
        )
        request[PRINCIPAL] = principal
        caller = self._admission.create_caller(request, principal)
        access.check_page_access(caller, request.method, path_pattern)
        async with self._admission.read_body(request, caller, MAX_FORM_BYTES) as body:
            context = RequestContext(
                self._renderer, request, caller, sessions.derive_csrf_token(cookie), _parse_form(body)
            )
            # If a form issues a secret, its `once` field holds an idempotency key. A reload or a double click
            # therefore issues no second secret.
            caller.idempotency_key = idempotency.parse_key(context.get_field("once"))
            return await self._call_handler(handler, context)

    async def _call_handler(self, handler: Handler, context: RequestContext) -> web.Response:
        request = context.request
        if request.method == "POST" and not hmac.compare_digest(
            context.get_field("csrf").encode(), context.csrf_token.encode()
        ):
            raise ForbiddenError("FORM_EXPIRED", "This form is out of date. Reload its page and try again.")
        path_parameters = dict(request.match_info)
        if not all(map(is_id, path_parameters.values())):
            raise NotFoundError("page")
        if "kind" not in path_parameters:
            return await handler(context, **path_parameters)
        owner = format_owner(path_parameters.pop("owner_type"), path_parameters.pop("owner"))
        return await handler(
            await endpoint_forms.authorize_section(context, owner, path_parameters.pop("kind")),
            **path_parameters,
        )


def _parse_form(body: bytes) -> MultiDict[str]:
    try:
        return MultiDict(parse_qsl(body.decode(errors="replace"), max_num_fields=MAX_FORM_FIELDS))
    except ValueError:
        raise RequestError(
            "INVALID_REQUEST", f"A form may have at most {MAX_FORM_FIELDS:,} fields."
        ) from None


async def _raise_not_found(context: RequestContext, rest: str) -> web.Response:
    raise NotFoundError("page")
