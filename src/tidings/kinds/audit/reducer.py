"""Builds the event, with an OCSF body, for an audit record."""

from contextlib import suppress

import msgspec
from msgspec import Raw

from tidings.core.config import Config, format_owner
from tidings.core.events import Event
from tidings.core.ids import make_time_ordered_id
from tidings.core.records import ParsedRecord, RecordOrigin, ReduceResult, is_id
from tidings.kinds.audit import catalogue, ocsf
from tidings.kinds.audit.ocsf_body import build_activity
from tidings.kinds.audit.record import NAME, AuditRecord

_encode = msgspec.json.Encoder().encode


def reduce_record(
    stream_state: bytes | None, parsed: ParsedRecord[AuditRecord], origin: RecordOrigin, config: Config
) -> ReduceResult:
    record, record_origin = parsed.record, origin.partition_offset
    event_id = make_time_ordered_id(origin.log_append_time, NAME, parsed.owner, record_origin)
    uid = parsed.id or event_id
    time_ms = origin.log_append_time if record.time is None else record.time
    operation = catalogue.find_operation(record.operation, config)
    activity_id = operation.activity_id if operation else ocsf.OTHER
    activity = build_activity(record, parsed.owner, uid, time_ms, activity_id, config.brand)
    # These two members are not set by `build_activity`, because a test event omits them.
    activity.metadata.log_name = "audit"
    activity.activity_name = record.operation if activity_id == ocsf.OTHER else None
    subject, actor_id = None, parsed.actor
    if origin.internal:
        # The engine wrote this record. Set `subject` and `actor` to the tenant and the user in its `details`,
        # so that erasing that tenant or user also erases the event.
        subject, actor_id = _get_subject(record), _get_detail_id(record, "user") or actor_id
    event = Event(
        id=event_id,
        kind=NAME,
        owner=parsed.owner,
        type=record.operation,
        log_append_time=origin.log_append_time,
        created_at=time_ms,
        body=Raw(_encode(activity)),
        webhook_id=f"msg_audit_{uid}",
        subject=subject,
        actor=actor_id,
        scheduled=bool(record.scheduled),
        record_id=parsed.id,
        record_origin=record_origin,
    )
    return ReduceResult(events=(event,))


def _get_subject(record: AuditRecord) -> str | None:
    """Return the project, organization or user in `record.details`, such as `project:prj_1`, or None."""
    for type_name in "project", "organization", "user":
        if id_ := _get_detail_id(record, type_name):
            return format_owner(type_name, id_)
    return None


def _get_detail_id(record: AuditRecord, type_name: str) -> str | None:
    """Return the member `<type_name>_id` of `record.details`, or None if it is absent or not a valid id."""
    # `details` is untrusted, because any producer can set the header that marks a record as internal.
    with suppress(KeyError, msgspec.DecodeError):
        if is_id(id_ := msgspec.json.decode((record.details or {})[f"{type_name}_id"], type=str)):
            return id_
    return None
