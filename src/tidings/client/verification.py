"""Verifies payment webhooks. For other kinds of webhook, use a Standard Webhooks library."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from multidict import CIMultiDict

from tidings.client.errors import VerificationError
from tidings.core.verification import TOLERANCE_SECONDS, verify_signature
from tidings.kinds.payments import body as payment_body
from tidings.kinds.payments.kind import PAYMENTS


class Headers(Protocol):
    """A dict, or any web framework's request headers."""

    def items(self) -> Iterable[tuple[str, str]]: ...


class PaymentEvent(payment_body.PaymentEvent, gc=True):
    """The body of a payment webhook. `data` has every member that was sent."""

    if not TYPE_CHECKING:
        type: str  # a newer engine may send types that this version does not list
    data: dict[str, Any]  # type: ignore[assignment]


def verify_payment_event(secret: str, body: bytes | str, headers: Headers) -> PaymentEvent:
    """Return the event in `body`, which must be the request's unparsed body.

    Raises VerificationError unless the request was signed with `secret` within five minutes of now.
    """
    if not secret:
        raise VerificationError("`secret` is empty.")
    body, header_values = body.encode() if isinstance(body, str) else body, CIMultiDict(list(headers.items()))
    if not verify_signature(PAYMENTS, secret, header_values, body, time.time()):
        raise VerificationError(
            "`X-Route-Signature` does not match `secret` and `body`, or `X-Route-Timestamp` is not within"
            f" {TOLERANCE_SECONDS} s of now."
        )
    try:
        event = msgspec.json.decode(body, type=PaymentEvent)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise VerificationError(f"`body` is not a payment event: {error}.") from None
    if event.id != header_values["X-Route-Event-Id"]:
        raise VerificationError("The `id` in `body` differs from `X-Route-Event-Id`.")
    return event
