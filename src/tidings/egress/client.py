"""The HTTP client that sends one request to a receiver and reports the result."""

import asyncio
from collections.abc import Mapping
from functools import lru_cache
from time import monotonic
from typing import Literal, Self

from msgspec import Struct

from tidings.core.errors import RequestError, UnavailableError
from tidings.core.receiver_auth import TlsSettings
from tidings.egress import url_policy
from tidings.egress.certificates import CertificateVerifier
from tidings.egress.connection import Connection
from tidings.egress.dialer import Dialer
from tidings.egress.dns import DnsLookup, DnsResolver, SystemDnsLookup
from tidings.egress.errors import Phase, PrivateAddressError, ReceiverError, RequestTrace, describe_error
from tidings.egress.pool import Pool, Reservation
from tidings.egress.redaction import SEARCHED_BYTES, Redactor
from tidings.egress.responses import Response, is_idle_close_notice
from tidings.egress.retry_after import get_retry_after
from tidings.settings import Settings

MAX_READ_RESPONSE_BYTES = 64 * 1024  # the limit of `post_and_read_body`, including response headers
ERROR_BODY_TIMEOUT_SECONDS = 0.5  # the maximum wait for the body of a response that is not a 2xx


class SendResult(Struct, frozen=True, gc=False):
    """The result of a request. Either `status` is set, or `failure` and `error` are set.

    If `is_exempt_host` is true, `response_body` is not safe to show a tenant. Every other field is safe.
    """

    status: int | None = None
    failure: Literal["timeout", "private_address", "error"] | None = None
    error: str | None = None
    peer: str | None = None
    retry_after: str | None = None
    connect_seconds: float = 0.0  # time spent opening a connection; 0 if a connection was reused
    response_body: str | None = None
    is_exempt_host: bool = False  # True if `response_body` is set and the host is in `egress_exempt`


class ConnectionCheck(Struct, frozen=True):
    """The result of one phase of `Client.diagnose_connection`."""

    name: str  # dns, address, connection or tls
    ok: bool
    detail: str


class Client:
    """An HTTPS client with no concurrency limit of its own. Create it inside a running event loop."""

    def __init__(self, settings: Settings, *, dns_lookup: DnsLookup | None = None) -> None:
        self._lookup = dns_lookup or SystemDnsLookup()
        self._resolver = DnsResolver(self._lookup)
        self._dialer = Dialer(settings, self._resolver)
        self._ca_file = settings.ca_file
        self.pool = Pool()
        self._headers = {"User-Agent": f"{settings.brand}-Webhook/1.0", "Content-Type": "application/json"}
        self._headers_with_accept = {**self._headers, "Accept": "*/*"}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.pool.close()
        self._resolver.close()
        if isinstance(self._lookup, SystemDnsLookup):
            await self._lookup.close()

    def create_verifier(self, tls: TlsSettings) -> CertificateVerifier:
        """Return a verifier with its own TLS context and session cache, for one endpoint."""
        return CertificateVerifier(self._ca_file, tls)

    async def post(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout: float,
        reservation: Reservation | None = None,
        verifier: CertificateVerifier | None = None,
        *,
        redactor: Redactor | None = None,
    ) -> SendResult:
        """Send one POST request. `timeout`, in seconds, covers every phase from DNS to the response headers.

        `reservation` must come from `pool` and match the origin of `url`. If `reservation` is None, the
        method first waits for a reservation. `timeout` starts after that wait.
        If `verifier` is set, `reservation` is required, and every request with the same `reservation.origin`
        must use that verifier, because those requests share pooled connections.
        If `redactor` is set and the status is not a 2xx, the result has the start of the response body.

        Raises UnavailableError if the resolver, the proxy or the local machine fails. Raises no other error.
        """
        if reservation is None:
            assert verifier is None
            reservation = await self.pool.reserve("/".join(url.split("/", 3)[:3]))
            try:
                return await self.post(url, headers, body, timeout, reservation, redactor=redactor)
            finally:
                self.pool.release(reservation)
        trace = RequestTrace()
        started_at = monotonic()
        response = None
        deadline = started_at + timeout
        try:
            authority, host_header, request_line = _prepare_request(url)
            default_headers = (
                self._headers if "accept" in map(str.lower, headers) else self._headers_with_accept
            )
            request_headers = {
                "Host": host_header,
                **default_headers,
                **headers,
                "Content-Length": str(len(body)),
            }
            if (connection := reservation.connection) is not None:
                reservation.reused_at = started_at
                trace.enter_phase(Phase.RESPONSE, connection.peer)
                try:
                    response = await connection.request(request_line, request_headers, body, deadline)
                except ReceiverError:  # the receiver may have closed the idle connection during the write
                    pass
                else:
                    if response.closes_connection and is_idle_close_notice(
                        response, monotonic() - started_at
                    ):
                        connection.abort()
                        response = None
            if connection is None or response is None:
                trace.enter_phase(Phase.DNS)
                reservation.reused_at = None
                connection = reservation.connection = await self._open_connection(
                    authority, trace, deadline, verifier
                )
                response = await connection.request(request_line, request_headers, body, deadline)
                self._dialer.save_session(connection, verifier)
        except UnavailableError:
            raise
        except Exception as error:
            return await self._build_failure_result(error, trace)
        response_body = None
        try:
            if redactor and not 200 <= response.status < 300:
                response_body = await _read_error_body(connection, response, redactor, deadline)
        except asyncio.CancelledError:
            connection.abort()
            raise
        await connection.finish_response(deadline)
        return SendResult(
            status=response.status,
            peer=connection.peer,
            retry_after=get_retry_after(response),
            connect_seconds=trace.connect_seconds,
            response_body=response_body,
            is_exempt_host=response_body is not None and self._dialer.is_exempt(authority),
        )

    async def post_and_read_body(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout: float,
        verifier: CertificateVerifier | None,
    ) -> tuple[SendResult, bytes]:
        """Like `post`, but use a connection outside the pool, and also return the response body.

        The body is truncated if the response is too large or too slow.
        """
        trace, deadline = RequestTrace(), monotonic() + timeout
        try:
            authority, host_header, request_line = _prepare_request(url)
            headers = {"Host": host_header, **self._headers, **headers, "Content-Length": str(len(body))}
            connection = await self._open_connection(authority, trace, deadline, verifier)
            try:
                response = await connection.request(
                    request_line, headers, body, deadline, MAX_READ_RESPONSE_BYTES
                )
                content, _ = await connection.read_body(MAX_READ_RESPONSE_BYTES, deadline)
            finally:
                connection.abort()
        except UnavailableError:
            raise
        except Exception as error:
            return await self._build_failure_result(error, trace), b""
        return SendResult(status=response.status, peer=connection.peer), content

    async def diagnose_connection(
        self, url: str, timeout: float = 10, verifier: CertificateVerifier | None = None
    ) -> list[ConnectionCheck]:
        """Connect to `url` and report each phase. Stops at the first phase that fails. Sends no request."""
        trace = RequestTrace()
        try:
            error_message = await self._try_connecting(url, timeout, trace, verifier)
        except UnavailableError as error:
            error_message = str(error)
        success_details = {
            Phase.DNS: "The name resolves.",
            Phase.ADDRESS: "Every address is allowed.",
            Phase.CONNECTION: f"Connected to {trace.peer}.",
            Phase.TLS: "The certificate is trusted, and matches the name.",
        }
        checks = [
            ConnectionCheck(phase.name.lower(), True, success_details[phase])
            for phase in Phase
            if phase < trace.phase
        ]
        if error_message:
            checks.append(ConnectionCheck(trace.phase.name.lower(), False, error_message))
        return checks

    async def _open_connection(
        self,
        authority: url_policy.Authority,
        trace: RequestTrace,
        deadline: float,
        verifier: CertificateVerifier | None,
    ) -> Connection:
        started_at = monotonic()
        async with asyncio.timeout(deadline - started_at):
            connection = await self._dialer.open(authority, trace, verifier)
        trace.connect_seconds = monotonic() - started_at
        self.pool.limit_lifetime(connection)
        return connection

    async def _try_connecting(
        self, url: str, timeout: float, trace: RequestTrace, verifier: CertificateVerifier | None
    ) -> str | None:
        try:
            async with asyncio.timeout(timeout):
                (await self._dialer.open(_prepare_request(url)[0], trace, verifier)).abort()
        except (ReceiverError, RequestError, OSError) as error:
            return (await self._build_failure_result(error, trace)).error
        return None

    async def _build_failure_result(self, error: Exception, trace: RequestTrace) -> SendResult:
        if isinstance(error, RequestError):
            return SendResult(failure="error", error=error.message)
        await self._dialer.raise_if_outage(error, trace.phase)
        message = describe_error(error, trace.phase)
        if isinstance(error, PrivateAddressError):
            return SendResult(failure="private_address", error=message)
        failure: Literal["timeout", "error"] = "timeout" if isinstance(error, TimeoutError) else "error"
        return SendResult(failure=failure, error=message, peer=trace.peer)


async def _read_error_body(
    connection: Connection, response: Response, redactor: Redactor, deadline: float
) -> str | None:
    """Return the redacted start of the body, or None if the body is empty or compressed."""
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        return None
    body, is_complete = await connection.read_body(
        SEARCHED_BYTES, min(deadline, monotonic() + ERROR_BODY_TIMEOUT_SECONDS)
    )
    return (redactor.redact_body(body, is_complete=is_complete) or None) if body else None


@lru_cache(maxsize=16384)
def _prepare_request(url: str) -> tuple[url_policy.Authority, str, str]:
    """Return the authority to connect to, the `Host` header and the request line."""
    authority, path_and_query = url_policy.parse_url(url)
    return authority, str(authority), f"POST {url_policy.encode_request_target(path_and_query)} HTTP/1.1"
