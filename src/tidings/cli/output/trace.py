"""Prints a trace as a tree: each record, its events, their deliveries and every attempt."""

from rich.text import Text
from rich.tree import Tree

from tidings.cli.output.console import create_console, escape_text, join_columns, print_line
from tidings.control.history.trace import Trace, TracedDelivery, TracedEvent, TracedRecord
from tidings.core.reasons import REASON_TEXTS

_SUCCESS_STYLE, _WARNING_STYLE, _FAILURE_STYLE = "green", "yellow", "red"
_STATE_STYLES = {
    "accepted": _SUCCESS_STYLE,
    "delivered": _SUCCESS_STYLE,
    "pending": _WARNING_STYLE,
    "duplicate": _WARNING_STYLE,
    "suppressed": _WARNING_STYLE,
}


def print_trace(trace: Trace) -> None:
    # A record's tree has the key `(time, position)`. If an event's record is not in `trace`, the event gets
    # its own tree, with the key `(time, event id)`.
    trees = {(record.at, record.position): Tree(_format_record(record)) for record in trace.records}
    for event in trace.events:
        if parent := trees.get((event.at, event.position or "")):
            branch = parent.add(_format_event(event))
        else:
            branch = trees[event.at, event.id] = Tree(
                join_columns(escape_text(event.at, "dim"), _format_event(event))
            )
        if isinstance(event.body, str):
            branch.add(join_columns("body", event.body))
        if event.reason:
            branch.add(
                join_columns(
                    escape_text("no delivery", _WARNING_STYLE), _format_reason(event.reason), event.message
                )
            )
        for delivery in event.deliveries:
            _add_delivery(branch, delivery)
    if trace.truncated:
        print_line("Some records are omitted. To see an earlier record, trace its record id.", "dim")
    for tree_key in sorted(trees, key=lambda tree_key: tree_key[0]):
        create_console().print(trees[tree_key])
    print_line(describe_watermark(trace), "dim")


def describe_watermark(trace: Trace) -> str:
    if trace.as_of is None:
        return "History may be incomplete: a stage has never run. See `tidings status`."
    return f"History is complete as of {trace.as_of}."


def _format_state(state: str) -> Text:
    return escape_text(state, f"bold {_STATE_STYLES.get(state, _FAILURE_STYLE)}")


def _format_reason(code: str | None) -> str | None:
    return f"{code}: {REASON_TEXTS[code]}" if code in REASON_TEXTS else code


def _format_record(record: TracedRecord) -> Text:
    location = escape_text(f"{record.topic} {record.position} {record.owner or ''}".strip(), "dim")
    name = f"record {record.id}" if record.id else "record"
    return join_columns(
        escape_text(record.at, "dim"),
        name,
        _format_state(record.outcome),
        _format_reason(record.reason),
        record.message,
        location,
    )


def _format_event(event: TracedEvent) -> Text:
    subject_version = event.subject and event.version and f"{event.subject} #{event.version}"
    return join_columns(
        escape_text(event.type, "bold"), subject_version, escape_text(f"event {event.id}", "dim")
    )


def _add_delivery(parent: Tree, delivery: TracedDelivery) -> None:
    next_attempt = delivery.next_attempt_at and f"next attempt at {delivery.next_attempt_at}"
    branch = parent.add(
        join_columns(
            _format_state(delivery.state), delivery.origin, _format_reason(delivery.reason), next_attempt
        )
    )
    branch.add(escape_text(f"endpoint {delivery.endpoint_id}  delivery {delivery.id}", "dim"))
    if delivery.blocked_by:
        branch.add(join_columns("waits for delivery", delivery.blocked_by))
    if isinstance(delivery.filter, str):
        branch.add(join_columns("filter", delivery.filter))
    if isinstance(delivery.failed_condition, str):
        branch.add(join_columns("failed condition", delivery.failed_condition))
    if isinstance(delivery.body, str):
        branch.add(join_columns("body in this endpoint's format", delivery.body))
    for attempt in delivery.attempts:
        is_success = attempt.status is not None and 200 <= attempt.status < 300
        result = escape_text(
            attempt.status or attempt.error, _SUCCESS_STYLE if is_success else _FAILURE_STYLE
        )
        attempt_branch = branch.add(
            join_columns(
                escape_text(attempt.at, "dim"),
                attempt.trigger,
                result,
                f"{attempt.duration_ms:,} ms",
                attempt.peer,
            )
        )
        if attempt.response_body:
            attempt_branch.add(join_columns("response body", " ".join(attempt.response_body.split())))
