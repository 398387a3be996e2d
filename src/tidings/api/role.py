"""Serves the API and the dashboard."""

from contextlib import AsyncExitStack
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from tidings.admission.body import close_connection_if_body_unread
from tidings.admission.controller import AdmissionController
from tidings.api import openapi
from tidings.api.arguments import parse_query
from tidings.api.responses import build_error_response, build_json_response
from tidings.api.router import Services, create_request_handler
from tidings.api.routes import (
    audit_webhooks,
    cancellations,
    deliveries,
    event_types,
    message_endpoints,
    operations,
    payment_webhooks,
    polling,
    publish,
    replays,
    sources,
    tenants,
)
from tidings.core.errors import RequestError
from tidings.dashboard.app import Dashboard
from tidings.kafka.publisher import Publisher
from tidings.runtime import Runtime
from tidings.storage.config_cache import ConfigCache
from tidings.tasks import run_until_first_completes
from tidings.telemetry import heartbeat, probes
from tidings.telemetry.http_protocol import DIRECT_ROUTES

ROUTES = [
    route
    for module in (
        publish,
        payment_webhooks,
        audit_webhooks,
        message_endpoints,
        polling,
        deliveries,
        tenants,
        operations,
        replays,
        event_types,
        cancellations,
        sources,
    )
    for route in module.routes.registered
]


@web.middleware
async def _render_errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return build_error_response(error.status, error.code, error.message)
    except web.HTTPNotFound:
        return build_error_response(404, "NOT_FOUND", "No such route.")
    except web.HTTPMethodNotAllowed as error:
        response = build_error_response(
            405, "METHOD_NOT_ALLOWED", f"This route accepts {error.headers['Allow']}."
        )
        response.headers["Allow"] = error.headers["Allow"]
        return response


def create_application(runtime: Runtime, services: Services, *, is_public: bool = False) -> web.Application:
    """Create the application. If `is_public`, it omits operator routes and rejects operator credentials."""
    app = web.Application(middlewares=[close_connection_if_body_unread, _render_errors_as_json])
    routes = [route for route in ROUTES if not (is_public and route.is_admin_route)]
    document = openapi.build_document(routes, include_probes=not is_public)
    app[DIRECT_ROUTES] = {}
    for route in routes:
        handler = create_request_handler(route, services, is_public=is_public)
        # An id can contain braces. aiohttp's default pattern for a path parameter does not match braces.
        app.router.add_route(route.method, route.path.replace("}", ":[^/]+}"), handler)
        if route.is_publishing:
            app[DIRECT_ROUTES][route.method, route.path] = partial(
                close_connection_if_body_unread, handler=handler
            )

    async def get_openapi_document(request: web.Request) -> web.Response:
        parse_query(request.query)
        return build_json_response(document, 200)

    app.router.add_get("/openapi.json", get_openapi_document)
    app.add_routes(Dashboard(runtime, services.admission, is_public=is_public).build_routes())
    return app


async def run(runtime: Runtime) -> None:
    config_cache = ConfigCache(runtime.pool, runtime.settings.brand)
    services = Services(config_cache, Publisher(runtime.settings), AdmissionController(runtime, config_cache))

    async def serve() -> None:
        await services.publisher.connected.wait()
        heartbeat.set_not_ready_reason(None)
        async with AsyncExitStack() as stack:
            # Bind the public listener before the main listener, which serves `/readyz`. The probe then
            # succeeds only when both listeners accept connections.
            if address := runtime.settings.public_address:
                public_app = create_application(runtime, services, is_public=True)
                await stack.enter_async_context(
                    probes.open_listener(public_app, address, "TIDINGS_PUBLIC_LISTEN")
                )
            await probes.serve_app(create_application(runtime, services), runtime.settings, runtime.stop)

    await run_until_first_completes(
        serve(), services.config_cache.run_refresh_loop(), services.publisher.run()
    )
