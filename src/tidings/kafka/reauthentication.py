"""Replaces a SASL connection before its session expires, for every aiokafka client in the process.

A session's lifetime is limited by `connections.max.reauth.ms` and by the token's expiry time. After the
session expires, the broker closes the connection on the next request. aiokafka ignores the lifetime, cannot
re-authenticate, and does not detect a refused token, so `install` patches aiokafka.
"""

import asyncio
from collections.abc import Awaitable
from math import inf
from time import monotonic
from typing import Any

from aiokafka import conn
from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.errors import SaslAuthenticationFailed
from aiokafka.protocol.admin import SaslAuthenticateRequest

from tidings.kafka.tokens.provider import TokenProvider

# A connection is replaced after this fraction of its session's lifetime. The remainder is a margin for
# requests that are queued behind a long poll.
USABLE_LIFETIME_FRACTION = 0.5

_get_connection = AIOKafkaClient._get_conn


class _OAuthAuthenticator(conn.OAuthAuthenticator):  # type: ignore[misc]
    async def step(self, payload: bytes | None) -> Any:
        # A non-empty response to the token is an error challenge. The broker fails the authentication once
        # the client has acknowledged the challenge (RFC 7628, section 3.2.3).
        return (b"\x01", True) if payload else await super().step(payload)


class _ExpiringConnection(conn.AIOKafkaConnection):  # type: ignore[misc]
    replace_at = inf  # after this `monotonic()` time, the next request opens a new connection

    def send(self, request: Any, expect_response: bool = True) -> Any:
        response = super().send(request, expect_response)
        return (
            self._set_replacement_time(response) if isinstance(request, SaslAuthenticateRequest) else response
        )

    async def _set_replacement_time(self, pending_response: Awaitable[Any]) -> Any:
        response = await pending_response
        if response.API_VERSION >= 1 and response.session_lifetime_ms > 0:
            self.replace_at = monotonic() + response.session_lifetime_ms / 1000 * USABLE_LIFETIME_FRACTION
        return response

    def authenticator_oauth(self) -> Any:
        return _OAuthAuthenticator(sasl_oauth_token_provider=self._sasl_oauth_token_provider)

    async def _do_sasl_handshake(self) -> None:
        provider = self._sasl_oauth_token_provider
        if not isinstance(provider, TokenProvider):
            await super()._do_sasl_handshake()
            return
        try:
            await super()._do_sasl_handshake()
        except SaslAuthenticationFailed:
            # The broker's message is omitted, because it can quote the token.
            raise SaslAuthenticationFailed(provider.refusal_message) from provider.record_refusal()
        provider.last_error = None

    def close_when_idle(self) -> None:
        in_flight = asyncio.gather(*(future for *_, future in self._requests), return_exceptions=True)
        in_flight.add_done_callback(lambda _: self.close(conn.CloseReason.IDLE_DROP))


async def _get_unexpired_connection(
    client: AIOKafkaClient, node_id: int, *, group: int = ConnectionGroup.DEFAULT, no_hint: bool = False
) -> Any:
    connection = client._conns.get((node_id, group))
    if isinstance(connection, _ExpiringConnection) and connection.replace_at <= monotonic():
        del client._conns[node_id, group]
        connection.close_when_idle()
    return await _get_connection(client, node_id, group=group, no_hint=no_hint)


def install() -> None:
    """Patch aiokafka's connection handling. Connections that are already open are not affected."""
    conn.AIOKafkaConnection = _ExpiringConnection
    AIOKafkaClient._get_conn = _get_unexpired_connection
