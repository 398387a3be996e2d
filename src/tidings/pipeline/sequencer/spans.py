"""Records the sequencer's span for each traced record. The record's events carry the span's context."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tidings.core.errors import InvalidRecordError
from tidings.core.records import ParsedRecord
from tidings.pipeline.sequencer.parser import MAX_LABEL_BYTES, ConsumedRecord
from tidings.pipeline.sequencer.unique_keys import Resolution
from tidings.telemetry.tracing import TRACEPARENT_HEADER

if TYPE_CHECKING:
    from tidings.telemetry.otel import Tracer


def trace_results(
    tracer: Tracer, records: Sequence[ConsumedRecord], results: Sequence[Resolution], start_time_ns: int
) -> None:
    """Record the spans of one batch, and set `traceparent` on the events in `results`."""
    for consumed, result in zip(records, results, strict=True):
        header = dict(consumed.record.headers).get(TRACEPARENT_HEADER) or b""
        # A ParsedRecord result means that the record is forwarded. The target partition's owner traces it.
        if isinstance(result, ParsedRecord) or not (header or tracer.starts_traces):
            continue
        span = tracer.start_span(
            f"sequence {consumed.kind.name}",
            "CONSUMER",
            header[:MAX_LABEL_BYTES].decode("latin-1"),
            {
                "messaging.system": "kafka",
                "messaging.destination.name": consumed.record.topic,
                "messaging.destination.partition.id": str(consumed.record.partition),
                "messaging.kafka.offset": consumed.record.offset,
            },
            may_be_root=True,
            start_time_ns=start_time_ns,
        )
        if span is None:
            continue
        if isinstance(result, InvalidRecordError):
            span.end({"tidings.outcome": "rejected"}, result.code)
            continue
        for event in result.events:
            event.traceparent = span.traceparent
        reason = {"tidings.reason": result.reason} if result.reason else {}
        span.end({"tidings.outcome": result.outcome, **reason})
