"""Listeners: local receivers with temporary endpoints, which are deleted when the listener stops.

Each listener has a random id, which is part of its endpoints' URLs. A running listener locks a file named
after that id. `delete_orphaned_endpoints` deletes the endpoints of each listener whose file is not locked.
"""

import re
import secrets
import socket
import uuid
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from tidings.core.config import Endpoint, format_owner
from tidings.core.errors import TidingsError
from tidings.core.signing import Credentials
from tidings.kinds.audit import catalogue
from tidings.local import demo_tenant, receiver
from tidings.local import state as local_state
from tidings.local.installation import DataDirectory
from tidings.local.ports import LOOPBACK
from tidings.runtime import Runtime
from tidings.storage import config_cache, endpoints, tenants

_PATH_PREFIX = "/tidings-listen/"
_LISTENER_ID_PATTERN = re.compile(_PATH_PREFIX + "([0-9a-f]+)/")


@asynccontextmanager
async def open_listener(
    runtime: Runtime,
    data_directory: DataDirectory,
    kinds: Collection[str],
    respond: receiver.Responder,
    log_request: receiver.RequestLogger,
    owners: Mapping[str, str] = demo_tenant.OWNERS,
) -> AsyncIterator[str]:
    """Start a receiver, create an endpoint for each of `kinds`, and yield the receiver's HTTPS origin.

    `owners` maps each kind to the owner of its endpoint.
    """
    listener_id = secrets.token_hex(4)
    secret = data_directory.identity.signing_secret
    runner = web.AppRunner(
        receiver.create_application(_PATH_PREFIX + listener_id, secret, respond, log_request),
        access_log=None,
        shutdown_timeout=1,
    )
    async with AsyncExitStack() as stack:
        server_socket = stack.enter_context(_bind_first_free_port(data_directory.identity.listener_ports))
        origin = _format_origin(server_socket.getsockname()[1])
        await runner.setup()
        stack.push_async_callback(_stop_server, runner)
        await web.SockSite(
            runner, server_socket, ssl_context=data_directory.ca.create_server_context()
        ).start()
        stack.push_async_callback(delete_orphaned_endpoints, runtime, data_directory)
        stack.callback(_get_lock_file(data_directory, listener_id).unlink, missing_ok=True)
        stack.enter_context(local_state.hold_file_lock(_get_lock_file(data_directory, listener_id)))
        await _create_endpoints(
            runtime, {kind: owners[kind] for kind in kinds}, origin, _PATH_PREFIX + listener_id, secret
        )
        yield origin


async def _stop_server(runner: web.AppRunner) -> None:
    for site in runner.sites:
        await site.stop()
    # Abort each connection, because a TLS shutdown waits for the peer and could outlive the event loop.
    for connection in runner.server.connections if runner.server else ():
        if connection.transport:
            connection.transport.abort()
    await runner.cleanup()


async def get_project_owners(runtime: Runtime, project_id: str) -> dict[str, str]:
    """Return the `owners` argument of `open_listener` for `project_id`.

    The owner of the audit endpoint is the organization that the project belongs to.
    """
    if (project := await tenants.get_row(runtime.pool, "projects", id=project_id)) is None:
        raise TidingsError(
            f"The local stack has no project `{project_id}`. Create it with PUT /admin/v1/projects/{{id}}."
        )
    return demo_tenant.get_owners(project_id) | {
        "audit": format_owner("organization", project["organization_id"])
    }


async def delete_orphaned_endpoints(runtime: Runtime, data_directory: DataDirectory) -> None:
    """Delete the endpoints of every listener that has stopped, in any tenant."""
    origins = [_format_origin(port) for port in data_directory.identity.listener_ports]
    orphans: list[tuple[Endpoint, Path]] = []
    for endpoint in await endpoints.list_origin_endpoints(runtime.pool, origins):
        url = runtime.keyring.decrypt_endpoint_credentials(endpoint).url
        if (match := _LISTENER_ID_PATTERN.search(url)) and not local_state.is_locked(
            lock_file := _get_lock_file(data_directory, match[1])
        ):
            orphans.append((endpoint, lock_file))
    if orphans:
        async with config_cache.config_transaction(runtime.pool) as tx:
            for endpoint, lock_file in orphans:
                await endpoints.mark_deleted(tx, endpoint)
                lock_file.unlink(missing_ok=True)


async def _create_endpoints(
    runtime: Runtime, owners: Mapping[str, str], origin: str, path: str, secret: str
) -> None:
    """Add `origin` to the approved origins, and insert an endpoint for each kind in `owners`.

    No audit record is written for these changes, because it would be delivered to the new listener.
    """
    start_offsets = await runtime.end_offset_reader.read_offsets()
    async with config_cache.config_transaction(runtime.pool) as tx:
        config = await config_cache.load_config(
            tx, runtime.settings.brand, ["organizations", "audit_operations"]
        )
        await tenants.upsert_row(tx, "origins", origin=origin)
        for kind, owner in owners.items():
            internal_id = str(uuid.uuid4())
            await endpoints.insert_endpoint(
                tx,
                internal_id=internal_id,
                id=internal_id,
                kind=kind,
                owner=owner,
                name="tidings listen",
                url=origin,
                origin=origin,
                encrypted_credentials=runtime.keyring.encrypt_credentials(
                    Credentials(secret, url=f"{origin}{path}/{kind}"), internal_id
                ),
                start_offsets=start_offsets.get(kind, b""),
                types=catalogue.list_available_operations(owner, config) if kind == "audit" else None,
            )


def _format_origin(port: int) -> str:
    return f"https://{LOOPBACK}:{port}"


def _bind_first_free_port(ports: Collection[int]) -> socket.socket:
    for port in ports:
        with suppress(OSError):
            return socket.create_server((LOOPBACK, port))
    raise TidingsError(f"All {len(ports)} ports for listeners are in use. Stop another `tidings listen`.")


def _get_lock_file(data_directory: DataDirectory, listener_id: str) -> Path:
    return data_directory.path / "listeners" / listener_id
