"""Starts the local installation and creates the per-test tenant for the `tidings_stack` pytest fixture."""

import asyncio
import json
import secrets
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from tidings.client import Client
from tidings.client.blocking import EventLoopThread
from tidings.control.auth import principals
from tidings.kinds.registry import KINDS
from tidings.local import demo_tenant
from tidings.local.installation import Installation, open_installation
from tidings.local.listeners import open_listener
from tidings.local.ports import LOOPBACK, find_free_port
from tidings.local.servers import cache
from tidings.runtime import open_runtime
from tidings.testing.receiver import DEFAULT_TIMEOUT_SECONDS, Receiver

DEFAULT_SETTINGS = {f"TIDINGS_{name}_RETRY_DELAYS": "0.2,0.2" for name in ("PAYMENT", "AUDIT", "MESSAGE")}


@dataclass(frozen=True, kw_only=True)
class TidingsStack:
    """One test's tenant. It has one endpoint for each event kind, and all of them deliver to `receiver`."""

    url: str  # the API's base URL
    kafka_brokers: str
    project_id: str
    organization_id: str
    key: str  # the project's API key, with `webhooks:read`, `webhooks:write` and `events:write`
    operator_token: str
    secret: str  # the signing secret of every endpoint
    client: Client  # publishes with `key`
    receiver: Receiver
    log_file: Path  # the engine's log

    def call_api(self, method: str, path: str, body: object = None, *, token: str | None = None) -> Any:
        """Send an API request, and return the decoded JSON response. `token` defaults to `key`.

        Raises AssertionError if the status is not 2xx.
        """
        __tracebackhide__ = True
        headers = {"Authorization": f"Bearer {token or self.key}"}
        with closing(
            HTTPConnection(self.url.removeprefix("http://"), timeout=DEFAULT_TIMEOUT_SECONDS)
        ) as http:
            http.request(method, path, None if body is None else json.dumps(body), headers)
            response = http.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise AssertionError(f"{method} {path} got {response.status}: {text}")
        return json.loads(text or "null")


@contextmanager
def run_installation(directory: Path, settings: Mapping[str, str]) -> Iterator[Installation]:
    cache.require_extra()
    overrides = {**DEFAULT_SETTINGS, "TIDINGS_LISTEN": f"{LOOPBACK}:{find_free_port()}", **settings}
    with open_installation(directory, overrides) as installation:
        with ThreadPoolExecutor(1) as executor:  # another plugin may have set this thread's event loop
            executor.submit(asyncio.run, installation.prepare()).result()
        installation.start()
        yield installation


class _Tenant:
    """A new tenant whose endpoints deliver to a local HTTP listener. `close` deletes the endpoints."""

    def __init__(self, installation: Installation) -> None:
        self.id, self.key = f"test_{secrets.token_hex(6)}", principals.generate_token(principals.KEY_PREFIX)
        self.receiver = Receiver()
        self._installation, self._exit_stack = installation, AsyncExitStack()

    async def create(self) -> None:
        runtime = await self._exit_stack.enter_async_context(open_runtime(self._installation.settings))
        await demo_tenant.create_tenant(runtime, self.key, self.id)
        await self._exit_stack.enter_async_context(
            open_listener(
                runtime,
                self._installation.data_directory,
                KINDS,
                self.receiver.respond,
                self.receiver.record_request,
                demo_tenant.get_owners(self.id),
            )
        )

    async def close(self) -> None:
        await self._exit_stack.aclose()


@contextmanager
def open_stack(installation: Installation) -> Iterator[TidingsStack]:
    installation.raise_if_exited()
    tenant, identity = _Tenant(installation), installation.data_directory.identity
    url = f"http://{installation.settings.listen}"
    thread = EventLoopThread(tenant)
    try:
        thread.run(tenant.create())
        with Client(url, tenant.key) as client:
            yield TidingsStack(
                url=url,
                kafka_brokers=",".join(installation.settings.kafka_brokers),
                project_id=tenant.id,
                organization_id=tenant.id,
                key=tenant.key,
                operator_token=identity.operator_token,
                secret=identity.signing_secret,
                client=client,
                receiver=tenant.receiver,
                log_file=installation.log_file,
            )
    finally:
        thread.stop()
    tenant.receiver.raise_handler_error()
