"""Records the fan-out's span for each traced event. The event's deliveries carry the span's context."""

from collections.abc import Iterable

from tidings.core.events import DeliveryGroup, Event
from tidings.telemetry import tracing

type Routes = Iterable[tuple[int, DeliveryGroup]]  # each group with its partition


def trace_routing(event: Event, routes: Routes) -> Routes:
    """Record a span for the routing of `event`, if it is traced, and return `routes`.

    `event.traceparent` is set to the new span before the lazy `routes` is consumed, so that the delivery
    groups carry the span's context.
    """
    attributes = {
        "tidings.event.id": event.id,
        "tidings.event.type": event.type,
        "tidings.owner": event.owner,
    }
    span = tracing.tracer and tracing.tracer.start_span(
        f"route {event.kind}", "CONSUMER", event.traceparent, attributes
    )
    if span:
        event.traceparent, routes = span.traceparent, list(routes)
        count = sum(not recipient.skipped for _, group in routes for recipient in group.endpoints)
        span.end({"tidings.delivery.count": count})
    return routes
