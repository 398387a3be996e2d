"""`/healthz`, `/readyz` and `/metrics`, which cover every process of one `tidings run`."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tidings.core.errors import ConfigurationError
from tidings.settings import Settings
from tidings.telemetry import heartbeat, metrics
from tidings.telemetry.http_protocol import HeaderTimeoutProtocol, install_direct_routes


def _build_probe_response(errors: dict[str, str | None]) -> web.Response:
    is_failing = any(errors.values())
    roles = {name: reason or "ok" for name, reason in errors.items()}
    return web.json_response({"ok": not is_failing, "roles": roles}, status=503 if is_failing else 200)


async def handle_healthz(request: web.Request) -> web.Response:
    """Respond with 503 if any process's heartbeat has timed out."""
    return _build_probe_response(
        {name: status.get_liveness_error() for name, status in heartbeat.read_heartbeats().items()}
    )


async def handle_readyz(request: web.Request) -> web.Response:
    """Respond with 503 if any process is unresponsive, starting, or waiting for Kafka or PostgreSQL."""
    return _build_probe_response(
        {
            name: status.get_liveness_error() or status.not_ready_reason
            for name, status in heartbeat.read_heartbeats().items()
        }
    )


async def handle_metrics(request: web.Request) -> web.Response:
    return web.Response(body=metrics.render_metrics(), content_type="text/plain", charset="utf-8")


ROUTES = [
    web.get("/healthz", handle_healthz),
    web.get("/readyz", handle_readyz),
    web.get("/metrics", handle_metrics),
]


def _should_log_record(record: logging.LogRecord) -> bool:
    """Return False if `record` reports a malformed request. The logged exception could quote a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


@asynccontextmanager
async def open_listener(
    app: web.Application, address: tuple[str, int], setting_name: str
) -> AsyncIterator[None]:
    """Serve `app` on `address`. If binding fails, raises a ConfigurationError that names `setting_name`."""
    logging.getLogger("aiohttp.server").addFilter(_should_log_record)
    runner = web.AppRunner(app, shutdown_timeout=5)
    await runner.setup()
    assert runner.server is not None
    install_direct_routes(runner.server, app)
    create_protocol = partial(HeaderTimeoutProtocol, runner.server)
    try:
        try:
            listener = await asyncio.get_running_loop().create_server(create_protocol, *address, backlog=1024)
        except OSError as error:
            raise ConfigurationError(f"{setting_name} cannot be used: {error.strerror}.") from None
        with closing(listener):
            yield
    finally:
        await runner.cleanup()


async def serve_app(app: web.Application, settings: Settings, stop: asyncio.Event) -> None:
    """Serve `app` and the probe routes on TIDINGS_LISTEN, until `stop` is set."""
    app.add_routes(ROUTES)
    async with open_listener(app, settings.address, "TIDINGS_LISTEN"):
        await stop.wait()


async def serve_probes(settings: Settings, stop: asyncio.Event) -> None:
    """Serve only the probe routes, for a `tidings run` without the `api` role."""
    heartbeat.set_not_ready_reason(None)
    await serve_app(web.Application(), settings, stop)
