"""Records the sender's span for each traced request. The request carries the span's context in a header.

A span records the endpoint's host and port, and the response's status code. It records no other part of the
URL, no headers and no body.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from msgspec.structs import replace

from tidings.core.config import Endpoint
from tidings.egress.client import SendResult
from tidings.egress.pool import Reservation
from tidings.pipeline.sender.request_builder import Payload
from tidings.pipeline.sender.retry_policy import is_success
from tidings.pipeline.sender.state import PendingDelivery
from tidings.pipeline.sender.transport import Transport
from tidings.telemetry.tracing import TRACEPARENT_HEADER

if TYPE_CHECKING:
    from tidings.telemetry.otel import Span, Tracer


async def send_traced_request(
    tracer: Tracer,
    deliveries: Sequence[PendingDelivery],
    transport: Transport,
    payload: Payload,
    reservation: Reservation,
    now: int,
) -> SendResult:
    """Call `transport.send_request`, in a span if any of `deliveries` is traced."""
    if not (span := _start_span(tracer, deliveries, transport.endpoint, payload)):
        return await transport.send_request(payload, reservation, now)
    try:
        result = await _add_header(transport, span.traceparent).send_request(payload, reservation, now)
    except BaseException as error:
        span.end(error_type=type(error).__name__)
        raise
    if result.status is None:
        span.end(error_type=result.failure)
    else:
        span.end(
            {"http.response.status_code": result.status}, None if is_success(result) else str(result.status)
        )
    return result


def _start_span(
    tracer: Tracer, deliveries: Sequence[PendingDelivery], endpoint: Endpoint, payload: Payload
) -> Span | None:
    traceparents = [value for pending in deliveries if (value := pending.delivery.event.traceparent)]
    if not traceparents:
        return None
    name, origin = f"deliver {endpoint.kind}", urlsplit(endpoint.origin)
    attributes: dict[str, str | int] = {
        "http.request.method": "POST",
        "server.address": origin.hostname or "",
        "server.port": origin.port or 443,
        "tidings.endpoint.id": endpoint.id,
    }
    if endpoint.options.batch:
        attributes |= {"tidings.batch.id": payload.event.id, "tidings.delivery.count": len(deliveries)}
        return tracer.start_linked_span(name, "CLIENT", traceparents, attributes)
    attributes |= {
        "tidings.event.id": payload.event.id,
        "tidings.delivery.id": deliveries[0].delivery.id,
        "tidings.attempt": deliveries[0].attempt_count + 1,
    }
    return tracer.start_span(name, "CLIENT", traceparents[0], attributes)


def _add_header(transport: Transport, traceparent: str) -> Transport:
    """Return a copy of `transport` that sends `traceparent`, unless the endpoint sets that header itself."""
    credentials = transport.credentials
    if TRACEPARENT_HEADER in map(str.lower, credentials.headers):
        return transport
    headers = credentials.headers | {TRACEPARENT_HEADER: traceparent}
    return dataclasses.replace(transport, credentials=replace(credentials, headers=headers))
