"""Fetches, caches and renews the OAuth access token of one endpoint."""

import asyncio
from http import HTTPStatus
from math import inf
from time import monotonic

from tidings.core.errors import UnavailableError
from tidings.core.receiver_auth import OAuth2Auth
from tidings.core.token_grant import (
    CLIENT_REJECTED_STATUSES,
    Token,
    TokenResponseError,
    build_token_request,
    parse_token_response,
)
from tidings.egress import url_policy
from tidings.egress.certificates import CertificateVerifier
from tidings.egress.client import Client, SendResult

TOKEN_TIMEOUT_SECONDS = 10.0
FAILURE_BACKOFF_SECONDS = 1.0  # the minimum time from a failed fetch to the next fetch


class TokenSource:
    """Caches one access token. Concurrent callers share a single token request."""

    def __init__(self, client: Client, auth: OAuth2Auth, verifier: CertificateVerifier | None) -> None:
        self._client, self._auth, self._verifier = client, auth, verifier
        self._token: Token | None = None
        self._fetch_task: asyncio.Task[Token | SendResult | UnavailableError] | None = None
        self._failed_at = -inf
        self._uses_basic_auth = True  # the client authentication method that last succeeded

    async def get_token(self, deadline: float) -> Token | SendResult:
        """Return a token, or the failure to report for the attempt. `deadline` is in monotonic seconds.

        A token that is due for renewal is returned immediately, and is renewed in the background.
        Raises UnavailableError if the resolver, the proxy or the local machine fails.
        """
        token, now = self._token, monotonic()
        if token and now < token.renew_at:
            return token
        if self._fetch_task is None or self._fetch_task.done():
            self._fetch_task = asyncio.create_task(self._renew_token())
        fetch_task = self._fetch_task
        if token and now < token.expires_at:
            return token
        await asyncio.wait([fetch_task], timeout=deadline - now)  # a timeout does not cancel the task
        if not fetch_task.done():
            return SendResult(failure="timeout", error=self._describe_failure("did not respond in time."))
        if isinstance(result := fetch_task.result(), UnavailableError):
            raise UnavailableError(str(result))
        return result

    def discard_token(self, token: Token) -> None:
        """Remove `token` from the cache, unless it has already been replaced."""
        if self._token is token:
            self._token = None

    async def _renew_token(self) -> Token | SendResult | UnavailableError:
        """Fetch and cache a token. An error is returned, not raised, because the task may have no waiter."""
        await asyncio.sleep(self._failed_at + FAILURE_BACKOFF_SECONDS - monotonic())
        result: Token | SendResult | UnavailableError
        try:
            result = await self._fetch_token()
        except UnavailableError as error:
            result = error
        if isinstance(result, Token):
            self._token = result
        else:
            self._failed_at = monotonic()
        return result

    async def _fetch_token(self) -> Token | SendResult:
        requested_at = monotonic()
        result, body = await self._post_token_request(uses_basic_auth=self._uses_basic_auth)
        if result.status in CLIENT_REJECTED_STATUSES:
            other_result, other_body = await self._post_token_request(
                uses_basic_auth=not self._uses_basic_auth
            )
            if other_result.status == HTTPStatus.OK:
                result, body, self._uses_basic_auth = other_result, other_body, not self._uses_basic_auth
        if result.status is None:
            return SendResult(
                failure=result.failure, error=self._describe_failure(f"is unreachable. {result.error}")
            )
        try:
            return parse_token_response(result.status, body, requested_at)
        except TokenResponseError as error:
            return SendResult(failure="error", error=self._describe_failure(f"{error}."))

    async def _post_token_request(self, *, uses_basic_auth: bool) -> tuple[SendResult, bytes]:
        headers, body = build_token_request(self._auth, uses_basic_auth=uses_basic_auth)
        return await self._client.post_and_read_body(
            self._auth.token_url, headers, body, TOKEN_TIMEOUT_SECONDS, self._verifier
        )

    def _describe_failure(self, predicate: str) -> str:
        return f"The OAuth token server {url_policy.parse_url(self._auth.token_url)[0]} {predicate}"
