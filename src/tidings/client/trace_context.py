"""Reads the application's current OpenTelemetry span, so that the engine can continue its trace."""

import sys


def get_trace_headers() -> dict[str, str]:
    """Return the `traceparent` header of the current span, or no header if there is no span."""
    if "opentelemetry.trace" not in sys.modules:  # the application cannot have started a span
        return {}
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    headers.pop("tracestate", None)  # the engine does not read it
    return headers
