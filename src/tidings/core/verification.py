"""Verifies a request's HMAC signature, as a receiver does."""

import hmac
from collections.abc import Mapping

from tidings.core.kind import Kind

TOLERANCE_SECONDS = 300


def verify_signature(kind: Kind, secret: str, headers: Mapping[str, str], body: bytes, now: float) -> bool:
    """Return True if the signature is valid, and its timestamp is within TOLERANCE_SECONDS of `now`."""
    # Every kind returns its signature headers in this order: id, timestamp, signature.
    event_id, timestamp, signatures = (
        headers.get(name, "") for name in kind.sign_request([secret], "", 0, b"")
    )
    if not (event_id + timestamp + signatures).isascii() or not timestamp.isdigit() or len(timestamp) > 12:
        return False
    *_, expected = kind.sign_request([secret], event_id, int(timestamp), body).values()
    is_recent = abs(now - int(timestamp)) <= TOLERANCE_SECONDS
    return is_recent and any(hmac.compare_digest(expected, signature) for signature in signatures.split())
