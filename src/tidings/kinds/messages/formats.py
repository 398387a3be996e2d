"""Request formats for receivers that were written for Svix, Outpost or CloudEvents."""

import hmac
from collections.abc import Sequence

import msgspec

from tidings.core.clock import SECOND_MS, format_rfc3339
from tidings.core.events import Event
from tidings.core.kind import Format
from tidings.core.signing import sign_standard_webhooks, sign_svix
from tidings.kinds.messages import cloudevents
from tidings.kinds.messages.reducer import MessageBody

_decode_body = msgspec.json.Decoder(MessageBody).decode


def _extract_data(event: Event) -> bytes:
    return bytes(_decode_body(event.body).data)


def _build_svix_headers(
    secrets: Sequence[str], event: Event, timestamp: int, body: bytes, signing_id: str
) -> dict[str, str]:
    """Return both the `webhook-*` and the `svix-*` headers. Svix can be configured to send either set."""
    headers = sign_svix(secrets, event.id, timestamp, body)
    return headers | {name.replace("webhook", "svix"): value for name, value in headers.items()}


def _build_outpost_headers(
    secrets: Sequence[str], event: Event, timestamp: int, body: bytes, signing_id: str
) -> dict[str, str]:
    """Return Outpost's default headers. Only `body` is signed, and the HMAC key is the secret as text."""
    signatures = (hmac.digest(secret.encode(), body, "sha256").hex() for secret in secrets)
    return {
        "x-outpost-event-id": event.id,
        "x-outpost-topic": event.type,
        "x-outpost-timestamp": format_rfc3339(timestamp * SECOND_MS).replace(".000", ""),
        "x-outpost-signature": "v0=" + ",".join(signatures),
    }


def _build_outpost_standard_headers(
    secrets: Sequence[str], event: Event, timestamp: int, body: bytes, signing_id: str
) -> dict[str, str]:
    """Return the headers of Outpost's Standard Webhooks mode."""
    headers = sign_standard_webhooks(secrets, event.id, timestamp, body, signing_id)
    return headers | {"webhook-topic": event.type}


def _build_standard_headers(
    secrets: Sequence[str], event: Event, timestamp: int, body: bytes, signing_id: str
) -> dict[str, str]:
    return sign_standard_webhooks(secrets, event.id, timestamp, body, signing_id)


FORMATS = {
    "svix": Format(_extract_data, _build_svix_headers),
    "outpost": Format(_extract_data, _build_outpost_headers),
    "outpost-standard": Format(_extract_data, _build_outpost_standard_headers),
    "cloudevents": Format(
        _extract_data,
        _build_standard_headers,
        cloudevents.wrap_data,
        cloudevents.CONTENT_TYPE,
        cloudevents.BATCH_CONTENT_TYPE,
    ),
}
