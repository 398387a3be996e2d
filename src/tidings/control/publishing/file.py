"""`tidings publish`: validates and publishes a file's records, and waits for the first delivery attempts."""

import asyncio
from collections.abc import Sequence
from time import monotonic

from tidings.control.history.trace import Trace, trace_record
from tidings.control.progress import ProgressCallback
from tidings.control.publishing.validation import ValidatedRecord, validate_records
from tidings.core.envelopes import MAX_RECORDS
from tidings.core.errors import RequestError, UnavailableError
from tidings.core.kind import Kind
from tidings.kafka.batch_publisher import RecordMetadata, publish_batches
from tidings.runtime import Runtime
from tidings.storage import config_cache

# The timeout applies to each record. It exceeds the default HTTP request timeout of every event kind.
TRACE_TIMEOUT_SECONDS = 30

_POLL_INTERVAL_SECONDS = 0.1
# No attempt is made while one of these reasons applies.
_BLOCKING_REASONS = ("paused", "awaiting_activation", "credentials_lost", "blocked")

NumberedRecords = Sequence[tuple[int, bytes]]


async def publish_records(
    runtime: Runtime, kind: Kind, records: NumberedRecords, on_progress: ProgressCallback
) -> list[RecordMetadata]:
    """Publish `records`, which are (line number, JSON) pairs. If any record is invalid, publish nothing."""
    validated = await _validate_in_batches(runtime, kind, records, on_progress)
    published: list[RecordMetadata] = []
    try:
        async for batch in publish_batches(runtime.settings, kind.name, validated):
            published += batch
            on_progress("Publishing", len(published) / len(records))
    except UnavailableError as error:
        raise UnavailableError(
            f"{error} Records from line {records[len(published)][0]} on may not have been published."
            " Republishing a record is safe if it has an id."
        ) from None
    return published


async def _validate_in_batches(
    runtime: Runtime, kind: Kind, records: NumberedRecords, on_progress: ProgressCallback
) -> list[ValidatedRecord]:
    validated: list[ValidatedRecord] = []
    for start in range(0, len(records), MAX_RECORDS):
        line_numbers, values = zip(*records[start : start + MAX_RECORDS], strict=True)
        try:
            validated += await validate_records(runtime, kind, values, None)
        except RequestError as error:
            raise RequestError(
                error.code, f"Line {line_numbers[error.index or 0]}: {error.message}"
            ) from None
        on_progress("Checking", len(validated) / len(records))
    return validated


async def wait_for_traces(
    runtime: Runtime, topic: str, published: Sequence[RecordMetadata], on_progress: ProgressCallback
) -> list[Trace]:
    """Wait for the trace of each record in `published` to be complete, and return the traces.

    After the first timeout, the remaining traces are returned without waiting, and may be incomplete.
    """
    config = await config_cache.load_config(runtime.pool, runtime.settings.brand)
    timeout_seconds = TRACE_TIMEOUT_SECONDS
    traces: list[Trace] = []
    for record in published:
        deadline = monotonic() + timeout_seconds
        while not is_trace_complete(trace := await trace_record(runtime, topic, *record, config=config)):
            if monotonic() > deadline:
                timeout_seconds = 0
                break
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        traces.append(trace)
        on_progress("Waiting", len(traces) / len(published))
    return traces


def is_trace_complete(trace: Trace) -> bool:
    """Return True if `trace` meets all of these conditions:

    - The record has an outcome.
    - History has every delivery of the record's events.
    - Each delivery has an attempt, a terminal state or a reason in `_BLOCKING_REASONS`.
    """
    return trace.has_results and all(
        # Until the watermark passes the event, some of its deliveries may be missing from history.
        (trace.as_of or "") > event.at
        and event.reason != "awaiting_fanout"
        and all(
            delivery.attempts or delivery.state != "pending" or delivery.reason in _BLOCKING_REASONS
            for delivery in event.deliveries
        )
        for event in trace.events
    )


def merge_traces(traces: Sequence[Trace]) -> Trace:
    records = [record for trace in traces for record in trace.records]
    events = [event for trace in traces for event in trace.events]
    return Trace(traces[0].as_of, records, events, truncated=False)
