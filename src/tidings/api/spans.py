"""Records a span for each traced publish request. The request's Kafka records carry the span's context."""

from collections.abc import Iterator
from contextlib import contextmanager

from tidings.core.errors import RequestError
from tidings.kafka.buffered_producer import Headers
from tidings.telemetry import tracing


@contextmanager
def trace_publishing(kind_name: str, traceparent: str | None) -> Iterator[Headers]:
    """Yield the Kafka headers for the request's records. There are none if the request is not traced."""
    span = tracing.tracer and tracing.tracer.start_span(f"publish {kind_name}", "SERVER", traceparent, {})
    if not span:
        yield ()
        return
    try:
        yield [(tracing.TRACEPARENT_HEADER, span.traceparent.encode())]
    except BaseException as error:
        span.end(error_type=error.code if isinstance(error, RequestError) else type(error).__name__)
        raise
    span.end()
