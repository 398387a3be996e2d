"""Sends the requests of one endpoint that has `auth` or `tls`."""

from collections.abc import Mapping
from http import HTTPStatus
from itertools import count
from math import inf
from time import monotonic

from msgspec.structs import replace

from tidings.core.receiver_auth import Auth, BasicAuth, OAuth2Auth, TlsSettings
from tidings.core.token_grant import format_basic_authorization
from tidings.egress.client import Client, SendResult
from tidings.egress.oauth import TokenSource
from tidings.egress.pool import Reservation
from tidings.egress.redaction import Redactor

# If the receiver rejects a newly fetched token, 401 responses do not trigger a token refresh for this long.
# Otherwise a receiver that rejects every token would cause a token request for each attempt.
REJECTED_TOKEN_BACKOFF_SECONDS = 1.0

_instance_numbers = count()


class EndpointClient:
    """Holds the endpoint's TLS context and OAuth token. Replace the instance if `auth` or `tls` changes."""

    def __init__(self, client: Client, auth: Auth | None, tls: TlsSettings | None) -> None:
        self._client, self.auth, self.tls = client, auth, tls
        self._verifier = client.create_verifier(tls) if tls else None
        self._pool_key_suffix = f" {next(_instance_numbers)}" if tls else ""
        self._auth_headers = (
            {"Authorization": format_basic_authorization(auth.username, auth.password)}
            if isinstance(auth, BasicAuth)
            else {}
        )
        self._tokens = TokenSource(client, auth, self._verifier) if isinstance(auth, OAuth2Auth) else None
        self._new_token_rejected_at = -inf

    def get_pool_key(self, origin: str) -> str:
        """Return the connection pool key. If `tls` is set, the key is unique, so no connection is shared."""
        return origin + self._pool_key_suffix

    async def post(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout: float,
        reservation: Reservation,
        *,
        redactor: Redactor | None = None,
    ) -> SendResult:
        """Like `Client.post`. `timeout` also covers fetching a token and repeating the request after a 401.

        `reservation` must have the key that `get_pool_key` returns.
        """
        assert reservation.origin.endswith(self._pool_key_suffix)
        if self._tokens is None:
            headers = {**headers, **self._auth_headers}
            return await self._client.post(
                url, headers, body, timeout, reservation, self._verifier, redactor=redactor
            )
        started_at = monotonic()
        deadline = started_at + timeout
        for is_repeat in False, True:
            if isinstance(token := await self._tokens.get_token(deadline), SendResult):
                return token
            sent_at, headers = monotonic(), {**headers, "Authorization": f"Bearer {token.value}"}
            redactor = redactor and replace(redactor, tokens=(*redactor.tokens, token.value))
            result = await self._client.post(
                url, headers, body, deadline - sent_at, reservation, self._verifier, redactor=redactor
            )
            if result.status != HTTPStatus.UNAUTHORIZED:
                self._new_token_rejected_at = -inf
                break
            if is_repeat:
                self._new_token_rejected_at = monotonic()
            elif monotonic() < self._new_token_rejected_at + REJECTED_TOKEN_BACKOFF_SECONDS:
                break
            else:
                self._tokens.discard_token(token)
        # Add the time spent before the final request to `connect_seconds`, so that it is not counted as
        # the receiver's latency.
        return replace(result, connect_seconds=result.connect_seconds + sent_at - started_at)
