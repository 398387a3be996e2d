"""Resolves host names, and distinguishes a receiver's DNS failure from an outage of the local resolver."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Sequence

import aiodns

from tidings.core.errors import UnavailableError
from tidings.egress import ip_policy
from tidings.egress.errors import ReceiverError

# Returns a name's addresses, or no addresses if the name does not exist. Raises OSError if the query fails.
DnsLookup = Callable[[str], Awaitable[Sequence[str]]]

LOOKUP_TIMEOUT_SECONDS = 20.0  # longer than any request's timeout
PROBE_TIMEOUT_SECONDS = 2.0

_NAME_NOT_FOUND_CODES = {aiodns.error.ARES_ENOTFOUND, aiodns.error.ARES_ENODATA, aiodns.error.ARES_EBADNAME}


class DnsQueryError(ReceiverError):
    """A query timed out or failed. The receiver is at fault only if the local resolver is healthy."""


class SystemDnsLookup:
    """Queries the hosts file and the system's DNS servers with c-ares, so a slow lookup blocks no thread."""

    def __init__(self, servers: Sequence[str] | None = None) -> None:
        # c-ares shortens its per-try timeout when a server is fast. A slow lookup then needs more tries.
        self._dns = aiodns.DNSResolver(servers, tries=6)

    async def __call__(self, name: str) -> Sequence[str]:
        try:
            answer = await self._dns.getaddrinfo(name, type=socket.SOCK_STREAM)
        except aiodns.error.DNSError as error:
            if error.args[0] in _NAME_NOT_FOUND_CODES:
                return ()
            raise OSError from error
        return [node.addr[0].decode() for node in answer.nodes]

    async def close(self) -> None:
        await self._dns.close()


class DnsResolver:
    """Resolves host names. Concurrent requests for the same name share one lookup."""

    def __init__(self, lookup: DnsLookup) -> None:
        self._lookup = lookup
        # The key is the host name, or "" for the health check. A task returns None if its query fails.
        self._pending_queries: dict[str, asyncio.Task[Sequence[str] | None]] = {}

    async def resolve(self, host: str) -> Sequence[str]:
        if address := ip_policy.parse_literal(host):
            return [address]
        addresses = await self._join_or_start_query(host, host, LOOKUP_TIMEOUT_SECONDS)
        if addresses is None:
            raise DnsQueryError("the DNS query failed or timed out")
        if not addresses:
            raise ReceiverError("the name was not found")
        return addresses

    async def check_health(self) -> None:
        """Query a random name, which cannot be cached. Raise UnavailableError if there is no answer."""
        # Use `.com`: systemd-resolved rejects single-label names, and resolvers answer `.test` and `.invalid`
        # without an upstream query.
        if (
            await self._join_or_start_query("", f"probe-{secrets.token_hex(8)}.com.", PROBE_TIMEOUT_SECONDS)
            is None
        ):
            raise UnavailableError("The DNS resolver does not answer.")

    def close(self) -> None:
        for task in self._pending_queries.values():
            task.cancel()

    def _join_or_start_query(self, key: str, name: str, timeout: float) -> Awaitable[Sequence[str] | None]:
        if key not in self._pending_queries:
            self._pending_queries[key] = asyncio.create_task(self._query(key, name, timeout))
        return asyncio.shield(self._pending_queries[key])

    async def _query(self, key: str, name: str, timeout: float) -> Sequence[str] | None:
        try:
            async with asyncio.timeout(timeout):
                return await self._lookup(name)
        except OSError:
            return None
        finally:
            del self._pending_queries[key]
