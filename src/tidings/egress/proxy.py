"""CONNECT tunnels through the egress proxy. The proxy receives a validated IP address, never a host name."""

import asyncio
import base64
from urllib.parse import unquote_to_bytes, urlsplit

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.egress import sockets
from tidings.egress.certificates import CertificateVerifier
from tidings.egress.connection import Connection
from tidings.egress.dns import DnsResolver
from tidings.egress.errors import ReceiverError, RequestTrace, describe_cause
from tidings.egress.responses import Response
from tidings.egress.url_policy import Authority

PROBE_TIMEOUT_SECONDS = 2.0


class ProxyConnectError(ReceiverError):
    """The proxy is healthy, but denied the destination or could not connect to it."""


class Proxy:
    def __init__(self, url: str, resolver: DnsResolver, verifier: CertificateVerifier) -> None:
        try:
            parts = urlsplit(url)
            self._verifier = verifier if parts.scheme == "https" else None
            self._authority = Authority(parts.hostname or "", parts.port or (443 if self._verifier else 80))
            if not self._authority.host:
                raise ValueError
        except ValueError:
            raise ConfigurationError(
                "TIDINGS_EGRESS_PROXY must be http[s]://[user:password@]host[:port]"
            ) from None
        self._resolver = resolver
        self._auth_headers = {}
        if parts.username:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._auth_headers["Proxy-Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"

    async def open_tunnel(self, address: str, port: int) -> Connection:
        destination = Authority(address, port).with_port
        connection = await self._connect()
        response = await connection.request(
            f"CONNECT {destination} HTTP/1.1", {**self._auth_headers, "Host": destination}, b""
        )
        if 200 <= response.status < 300:
            return connection
        connection.abort()
        raise _classify_rejection(response)

    async def check_health(self, *, has_answered_connect: bool) -> None:
        """Raise UnavailableError unless the proxy is up and not overloaded.

        The proxy must accept a new connection. If `has_answered_connect` is false, the proxy must also
        answer `OPTIONS *` with a status other than 429 or 503. That request is needed because a CONNECT
        timeout does not distinguish a hung proxy from an unreachable receiver.
        """
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                connection = await self._connect()
                status = None
                if not has_answered_connect:
                    headers = {**self._auth_headers, "Host": self._authority.with_port, "Max-Forwards": "0"}
                    status = (await connection.request("OPTIONS * HTTP/1.1", headers, b"")).status
                connection.abort()
        except (ReceiverError, OSError) as error:
            raise _create_unreachable_error(error) from None
        if status in (429, 503):
            raise _create_overload_error(status)

    async def _connect(self) -> Connection:
        try:
            return await sockets.connect_happy_eyeballs(
                await self._resolver.resolve(self._authority.host), self._dial, RequestTrace()
            )
        except (ReceiverError, OSError) as error:
            raise _create_unreachable_error(error) from None

    async def _dial(self, address: str, _: RequestTrace) -> Connection:
        connection = await sockets.connect(address, self._authority.port)
        return (
            await sockets.start_tls(connection, self._verifier, self._authority.host, address)
            if self._verifier
            else connection
        )


def _classify_rejection(response: Response) -> UnavailableError | ReceiverError:
    """Return the error for a non-2xx response to CONNECT.

    The error is UnavailableError if the proxy is the cause, ProxyConnectError if the destination is the
    cause, and ReceiverError if the response is ambiguous.
    """
    status, headers = response.status, response.headers
    if status in (401, 407):
        # Smokescreen responds 407 both to a denied destination and to a client that it cannot identify.
        reason = headers.get("X-Smokescreen-Error")
        if reason is None or "Client role cannot be determined" in reason:
            return UnavailableError("The proxy rejects the credentials in TIDINGS_EGRESS_PROXY.")
        return ProxyConnectError(f"the proxy denied the destination ({status})")
    if status == 429 or (status == 503 and "Retry-After" in headers):
        return _create_overload_error(status)
    # Squid responds 503 for an unreachable destination, so `check_health` must determine the cause.
    return (ReceiverError if status == 503 else ProxyConnectError)(f"the proxy answered {status}")


def _create_overload_error(status: int) -> UnavailableError:
    return UnavailableError(f"The proxy is overloaded: it responded with status {status}.")


def _create_unreachable_error(error: Exception) -> UnavailableError:
    return UnavailableError(f"The proxy cannot be reached: {describe_cause(error)}.")
