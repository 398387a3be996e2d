"""Builds the event for a message record."""

from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from tidings.core.clock import format_rfc3339
from tidings.core.config import Config
from tidings.core.events import Event
from tidings.core.ids import make_time_ordered_id
from tidings.core.records import ParsedRecord, RecordOrigin, ReduceResult
from tidings.kinds.messages.event_types import RESERVED_PREFIX
from tidings.kinds.messages.record import NAME, MessageRecord

_encode = msgspec.json.Encoder().encode


class MessageBody(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The request body of a message."""

    id: Annotated[str, Meta(description="Equal to the `webhook-id` header, and the same on every retry.")]
    type: Annotated[str, Meta(description="The event type, such as `invoice.paid`.")]
    timestamp: Annotated[str, Meta(description="The publication time, in RFC 3339.")]
    key: Annotated[str | None, Meta(description="The record's `key`, if it has one.")] = None
    sequence: Annotated[int | None, Meta(description="1, 2, 3 within the key, with no gaps.")] = None
    data: Annotated[Raw, Meta(description="The producer's `data`, byte for byte.")]


def reduce_record(
    stream_state: bytes | None, parsed: ParsedRecord[MessageRecord], origin: RecordOrigin, config: Config
) -> ReduceResult:
    """Return the message's event and, if the record has a `key`, the new stream state.

    `stream_state` holds a decimal number: the last sequence number assigned for the record's `key`.
    """
    record = parsed.record
    record_origin = origin.partition_offset
    sequence = int(stream_state or 0) + 1 if record.key else None
    event_id = make_time_ordered_id(origin.log_append_time, NAME, parsed.owner, record_origin)
    body = MessageBody(
        id=event_id,
        type=record.type,
        timestamp=format_rfc3339(origin.log_append_time),
        key=record.key,
        sequence=sequence,
        data=record.data,
    )
    event = Event(
        id=event_id,
        kind=NAME,
        owner=parsed.owner,
        type=record.type,
        log_append_time=origin.log_append_time,
        created_at=origin.log_append_time,
        body=Raw(_encode(body)),
        subject=record.key,
        version=sequence,
        is_operational=record.type.startswith(RESERVED_PREFIX),
        record_id=parsed.id,
        record_origin=record_origin,
    )
    return ReduceResult(state=b"%d" % sequence if sequence else None, events=(event,))
