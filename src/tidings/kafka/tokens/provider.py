"""Caches and renews one access token for many Kafka connections."""

import abc
import asyncio
import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.core.kafka_login import OAUTH_MECHANISM
from tidings.core.token_grant import Token

FETCH_TIMEOUT_SECONDS = 12.0
# The maximum time that a new connection waits for a token renewal before it uses the cached, unexpired token.
# The value must be well below the consumer group's session timeout.
RENEWAL_WAIT_SECONDS = 0.5
FETCH_BACKOFF_SECONDS = 1.0  # the minimum time from the end of one fetch to the start of the next

log = logging.getLogger("tidings")


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Thread-safe and independent of any event loop, because Faust's consumer runs in its own thread."""

    refusal_message: str  # the error message if a broker refuses a token
    timeout_message: str  # the error message if a fetch exceeds FETCH_TIMEOUT_SECONDS

    def __init__(self) -> None:
        # The cause of the last failed fetch or login. A successful login clears it.
        self.last_error: ConfigurationError | UnavailableError | None = None
        self._token: Token | None = None
        self._renew_at = -inf
        self._fetch: Future[None] = Future()
        self._next_fetch_at = -inf
        self._fetch_error: ConfigurationError | UnavailableError | None = None
        self._lock = threading.Lock()

    @abc.abstractmethod
    def fetch_token(self) -> Token:
        """Fetch a new token synchronously.

        Raises ConfigurationError or UnavailableError. The error's message must contain no secret.
        """

    def get_client_options(self) -> dict[str, Any]:
        """Return the keyword arguments with which an aiokafka client uses this provider."""
        return {"sasl_mechanism": OAUTH_MECHANISM, "sasl_oauth_token_provider": self}

    async def token(self) -> str:
        """Return an unexpired token, or raise KafkaConnectionError, which aiokafka retries.

        The error's `__cause__` is the ConfigurationError or UnavailableError of the fetch.
        """
        if monotonic() >= self._renew_at:
            timeout = RENEWAL_WAIT_SECONDS if self._get_unexpired_token() else FETCH_TIMEOUT_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._start_fetch()), timeout)
        if token := self._get_unexpired_token():
            return token.value
        self.last_error = error = self._fetch_error or UnavailableError(self.timeout_message)
        raise KafkaConnectionError(str(error)) from error

    def record_refusal(self) -> ConfigurationError:
        """Schedule an immediate renewal because a broker refused the token. Return the error to report."""
        self._renew_at = -inf
        self.last_error = error = ConfigurationError(self.refusal_message)
        return error

    def _get_unexpired_token(self) -> Token | None:
        token = self._token
        return token if token and monotonic() < token.expires_at else None

    def _start_fetch(self) -> Future[None]:
        """Start a new fetch if one is allowed, and return the future of the latest fetch.

        A new fetch is allowed once the previous fetch has timed out, or FETCH_BACKOFF_SECONDS after it ended.
        """
        with self._lock:
            if monotonic() >= self._next_fetch_at:
                self._next_fetch_at = monotonic() + FETCH_TIMEOUT_SECONDS
                self._fetch, self._fetch_error = Future(), None
                self._fetch.set_running_or_notify_cancel()  # so that a waiter's timeout cannot cancel it
                # A daemon thread does not delay the exit of the process, unlike an executor's thread.
                threading.Thread(target=self._run_fetch, args=[self._fetch], daemon=True).start()
            return self._fetch

    def _run_fetch(self, fetch: Future[None]) -> None:
        try:
            self._token = token = self.fetch_token()
            self._renew_at = token.renew_at
        except (ConfigurationError, UnavailableError) as error:
            self._fetch_error = error
            if self._get_unexpired_token():
                log.warning("The Kafka token is still valid, but its renewal failed. %s", error)
        finally:
            self._next_fetch_at = monotonic() + FETCH_BACKOFF_SECONDS
            fetch.set_result(None)
