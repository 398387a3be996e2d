"""Opens TCP and TLS connections, with Happy Eyeballs (RFC 8305) for a host with several addresses."""

import asyncio
import errno
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

from aiohappyeyeballs._staggered import staggered_race

from tidings.core.errors import UnavailableError
from tidings.egress.certificates import CertificateVerifier
from tidings.egress.connection import Connection
from tidings.egress.errors import RequestTrace, describe_cause

CONNECTION_ATTEMPT_DELAY_SECONDS = 0.4  # the delay before the next address is tried in parallel
MAX_CONCURRENT_ATTEMPTS = 3
MAX_ADDRESSES = 16
TLS_SHUTDOWN_TIMEOUT_SECONDS = 120.0  # never reached: the request's deadline expires first

_RESOURCE_EXHAUSTION_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


async def connect(address: str, port: int) -> Connection:
    try:
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: Connection(address), address, port
        )
    except OSError as error:
        # For an IPv6 address, EADDRNOTAVAIL means that the local host lacks IPv6. That error would recur
        # for every receiver with an AAAA record, so it is not converted to UnavailableError.
        out_of_ports = error.errno == errno.EADDRNOTAVAIL and ":" not in address
        if out_of_ports or error.errno in _RESOURCE_EXHAUSTION_ERRNOS:
            raise UnavailableError(f"No socket can be opened: {describe_cause(error)}.") from None
        raise
    return connection


async def start_tls(
    tcp_connection: Connection, verifier: CertificateVerifier, host: str, peer: str
) -> Connection:
    """Upgrade `tcp_connection` to TLS and verify the certificate for `host`. On failure, abort and raise."""
    tls_connection = Connection(peer, tcp_connection.transports)
    try:
        if tcp_connection.transport is None or tcp_connection.transport.is_closing():
            raise ConnectionResetError
        transport = await asyncio.get_running_loop().start_tls(
            tcp_connection.transport,
            tls_connection,
            verifier.get_context(host),
            server_hostname=host,
            ssl_shutdown_timeout=TLS_SHUTDOWN_TIMEOUT_SECONDS,
        )
        if transport is None:
            raise ConnectionResetError
        verifier.verify_hostname(host, transport.get_extra_info("ssl_object"))
    except BaseException:
        tcp_connection.abort()
        raise
    tls_connection.connection_made(transport)
    return tls_connection


async def connect_happy_eyeballs(
    addresses: Sequence[str],
    dial: Callable[[str, RequestTrace], Awaitable[Connection]],
    trace: RequestTrace,
) -> Connection:
    """Return the first connection that is established. Only the first MAX_ADDRESSES candidates are tried.

    If every attempt fails, `_rank_failure` selects one attempt, and its error is raised. On cancellation, the
    pending attempt with the highest `phase` is selected. In both cases, `trace` receives the selected
    attempt's phase and address.
    """
    candidates = _interleave_address_families(addresses)[:MAX_ADDRESSES]
    if len(candidates) == 1:
        return await dial(candidates[0], trace)
    pending: dict[asyncio.Task[Any], RequestTrace] = {}
    failures: list[tuple[Exception, RequestTrace]] = []
    connections: list[Connection] = []

    async def try_address(address: str) -> Connection:
        if len(pending) == MAX_CONCURRENT_ATTEMPTS:
            oldest_task = next(iter(pending))
            del pending[oldest_task]
            oldest_task.cancel()
        task = _get_current_task()
        address_trace = pending[task] = RequestTrace()
        try:
            connections.append(await dial(address, address_trace))
        except Exception as error:
            pending.pop(task, None)
            failures.append((error, address_trace))
            raise
        return connections[-1]

    try:
        winner, _, _ = await staggered_race(
            [partial(try_address, address) for address in candidates], CONNECTION_ATTEMPT_DELAY_SECONDS
        )
        if _get_current_task().cancelling():  # staggered_race swallows a cancellation during its cleanup
            raise asyncio.CancelledError
        if winner is not None:
            connections.remove(winner)
            return winner
    except asyncio.CancelledError:
        reported_trace = max(pending.values(), key=lambda candidate: candidate.phase, default=trace)
        trace.enter_phase(reported_trace.phase, reported_trace.peer)
        raise
    finally:
        for connection in connections:
            connection.abort()
    error, reported_trace = max(failures, key=lambda failure: _rank_failure(*failure))
    trace.enter_phase(reported_trace.phase, reported_trace.peer)
    raise error


def _interleave_address_families(addresses: Sequence[str]) -> list[str]:
    families: dict[bool, list[str]] = {}
    for address in dict.fromkeys(addresses):
        families.setdefault(":" in address, []).append(address)
    return [address for address in chain(*zip_longest(*families.values())) if address]


def _rank_failure(error: Exception, trace: RequestTrace) -> tuple[int, ...]:
    """Return a sort key for a failed connection attempt.

    The key prefers UnavailableError, then the highest `trace.phase`, then SSLError, then ConnectionError.
    """
    return (
        isinstance(error, UnavailableError),
        trace.phase,
        isinstance(error, ssl.SSLError),
        isinstance(error, ConnectionError),
    )


def _get_current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task
