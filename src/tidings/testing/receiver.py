"""The receiver of `tidings_stack`. It records each webhook, and can pass it to the code under test."""

import asyncio
import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from tidings.local.receiver import ReceivedRequest, ReceiverResponse, Responder, create_forwarding_responder

DEFAULT_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class WebhookRequest:
    """A received webhook request whose signature is valid. Each retry is a separate request."""

    kind: str
    headers: Mapping[str, str]  # case-insensitive
    body: bytes
    status: int = 0  # the response's status; 0 while the request is being handled

    @property
    def json(self) -> Any:
        return json.loads(self.body)


class Receiver:
    """Responds 200 to each request, unless `handle_with` or `forward_to` was called."""

    def __init__(self) -> None:
        self._responder: Responder | None = None
        self._requests: list[WebhookRequest] = []
        self._handler_errors: list[BaseException] = []
        self._notes: list[str] = []  # a description of each failed request, for the timeout error message
        self._changed = threading.Condition()

    def handle_with(self, handler: Callable[[WebhookRequest], int | None]) -> None:
        """Call `handler` in a worker thread for each request.

        `handler` returns the HTTP status, or None for 200. If it raises an exception, the response is 500 and
        the test fails with that exception.
        """
        errors = self._handler_errors

        def call_handler(request: ReceivedRequest) -> ReceiverResponse:
            try:
                return ReceiverResponse(handler(_convert_request(request)) or 200)
            except BaseException as error:  # `pytest.fail` raises a BaseException
                errors.append(error)
                return ReceiverResponse(500)

        self._responder = lambda request: asyncio.to_thread(call_handler, request)

    def forward_to(self, url: str) -> None:
        """Forward each request with its headers to the server at `url`, and respond with its status."""
        self._responder = create_forwarding_responder(url)

    @property
    def requests(self) -> list[WebhookRequest]:
        """Every request with a valid signature that has been responded to, oldest first."""
        return self._requests.copy()

    def wait_for_requests(
        self,
        count: int = 1,
        *,
        kind: Literal["messages", "payments", "audit"] | None = None,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> list[WebhookRequest]:
        """Wait for at least `count` requests of `kind`, including retries, and return all such requests.

        If `kind` is None, every kind matches.

        Raises AssertionError after `timeout_seconds`. If the handler raised an exception, re-raises it.
        """
        __tracebackhide__ = True

        def list_matches() -> list[WebhookRequest]:
            return [request for request in self._requests if kind in (None, request.kind)]

        with self._changed:
            self._changed.wait_for(
                lambda: self._handler_errors or len(list_matches()) >= count, timeout_seconds
            )
            self.raise_handler_error()
            if len(matches := list_matches()) < count:
                summary = f"Expected {count} requests within {timeout_seconds:g} s, but got {len(matches)}."
                raise AssertionError(" ".join([summary, *self._notes[-3:]]))
            return matches

    def raise_handler_error(self) -> None:
        """If the handler has raised an exception, remove the handler and raise its first exception."""
        if self._handler_errors:
            error, self._responder = self._handler_errors[0], None
            self._handler_errors = []  # calls that are still running append to the old list
            raise error

    async def respond(self, request: ReceivedRequest) -> ReceiverResponse:
        return await self._responder(request) if self._responder else ReceiverResponse(200)

    def record_request(self, request: ReceivedRequest, response: ReceiverResponse) -> None:
        with self._changed:
            if request.verified:
                self._requests.append(replace(_convert_request(request), status=response.status))
            if response.status >= 300:
                cause = response.note or ("from the handler" if request.verified else "invalid signature")
                self._notes.append(f"A request got {response.status} ({cause}).")
            self._changed.notify_all()


def _convert_request(request: ReceivedRequest) -> WebhookRequest:
    return WebhookRequest(request.kind.name, request.headers, request.body)
