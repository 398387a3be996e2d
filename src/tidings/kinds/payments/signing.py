"""The signature headers of a payment request."""

from collections.abc import Sequence

from tidings.core.signing import compute_signature, get_keyed_hmac


def build_signature_headers(
    secrets: Sequence[str], event_id: str, timestamp: int, body: bytes, signing_id: str = ""
) -> dict[str, str]:
    """Return the `X-Route-*` headers. The HMAC key is the whole secret as text.

    Verifiers accept exactly one signature, so only `secrets[0]` is used and a rotation has no overlap.
    """
    signature = compute_signature(get_keyed_hmac(secrets[0], str.encode), event_id, timestamp, body).hex()
    return {
        "X-Route-Event-Id": event_id,
        "X-Route-Timestamp": str(timestamp),
        "X-Route-Signature": f"v1={signature}",
    }
