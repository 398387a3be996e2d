"""A wrapper of the OpenTelemetry SDK that represents span contexts as `traceparent` strings."""

import logging
import os
import threading
from collections.abc import Iterable, Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tidings import __version__
from tidings.core.errors import ConfigurationError
from tidings.telemetry.tracing import TRACEPARENT_HEADER

SHUTDOWN_TIMEOUT_SECONDS = 2.0

type Attributes = Mapping[str, str | int]

_propagator = TraceContextTextMapPropagator()


def _parse_traceparent(traceparent: str) -> trace.SpanContext:
    """Return the context of `traceparent`. A malformed value yields a context whose `is_valid` is False."""
    return trace.get_current_span(_propagator.extract({TRACEPARENT_HEADER: traceparent})).get_span_context()


class Span:
    def __init__(self, span: trace.Span) -> None:
        self._span, context = span, span.get_span_context()
        self.traceparent = f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"

    def end(self, attributes: Attributes | None = None, error_type: str | None = None) -> None:
        """End the span. `error_type` marks it as failed, and must be a code, never an error's message."""
        self._span.set_attributes(attributes or {})
        if error_type:
            self._span.set_attribute("error.type", error_type)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracer:
    def __init__(self, processor: SpanProcessor, resource: Resource) -> None:
        self._processor = processor
        # Start new traces only if a sampler is configured, because the SDK's default traces every record.
        self.starts_traces = bool(os.environ.get("OTEL_TRACES_SAMPLER"))

        def create_sdk_tracer(sampler: sampling.Sampler | None) -> trace.Tracer:
            provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
            provider.add_span_processor(processor)
            return provider.get_tracer("tidings", __version__)

        self._tracer = create_sdk_tracer(None)  # with the sampler of OTEL_TRACES_SAMPLER
        self._always_on_tracer = create_sdk_tracer(sampling.ALWAYS_ON)

    def start_span(
        self,
        name: str,
        kind: str,
        traceparent: str | None,
        attributes: Attributes,
        *,
        may_be_root: bool = False,
        start_time_ns: int | None = None,
    ) -> Span | None:
        """Start a child of `traceparent`. `kind` is the name of a `SpanKind`.

        If `traceparent` is missing or malformed, returns None unless `may_be_root` is true and the sampler
        selects a new trace. The child of an unsampled parent is not exported, but has a `traceparent`.
        """
        parent = _parse_traceparent(traceparent or "")
        if not (parent.is_valid or (may_be_root and self.starts_traces)):
            return None
        context = trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())
        span = self._tracer.start_span(
            name, context, trace.SpanKind[kind], attributes, start_time=start_time_ns
        )
        return Span(span) if parent.is_valid or span.is_recording() else None

    def start_linked_span(
        self, name: str, kind: str, traceparents: Iterable[str], attributes: Attributes
    ) -> Span | None:
        """Start a root span with a link to each sampled context. Returns None if there is no such context."""
        contexts = map(_parse_traceparent, traceparents)
        if not (links := [trace.Link(context) for context in contexts if context.trace_flags.sampled]):
            return None
        return Span(
            self._always_on_tracer.start_span(name, Context(), trace.SpanKind[kind], attributes, links)
        )

    def shut_down(self) -> None:
        # Use a thread with a timeout, because the SDK's shutdown waits up to 30 s for the exporter's retries.
        thread = threading.Thread(target=self._processor.shutdown, daemon=True)
        thread.start()
        thread.join(SHUTDOWN_TIMEOUT_SECONDS)


def _redact_export_error(record: logging.LogRecord) -> bool:
    """Reduce each exception to its type, because its message can quote the collector's URL or a header."""
    if isinstance(record.args, tuple):
        record.args = tuple(type(arg).__name__ if isinstance(arg, Exception) else arg for arg in record.args)
    return True


def _redact_header_error(record: logging.LogRecord) -> bool:
    record.msg, record.args = "Ignoring an item of OTEL_EXPORTER_OTLP_HEADERS that is not `name=value`.", ()
    return True


def create_tracer(role: str) -> Tracer:
    """Return a tracer that exports from its own thread, and drops spans when its bounded queue is full."""
    logging.getLogger(OTLPSpanExporter.__module__).addFilter(_redact_export_error)
    logging.getLogger("opentelemetry.util.re").addFilter(_redact_header_error)
    resource = Resource.create({"tidings.role": role})
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "tidings"}))
    try:
        return Tracer(BatchSpanProcessor(OTLPSpanExporter()), resource)
    except ValueError as error:
        raise ConfigurationError(f"An OTEL_* variable is not valid: {error}") from None
