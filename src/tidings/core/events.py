"""The items of the engine's internal topics.

Each Kafka record's value is a JSON array of items, except in the `rejects` topic.
"""

from typing import Literal

from msgspec import Raw, Struct, field

from tidings.core.ids import make_delivery_id

Outcome = Literal["accepted", "duplicate", "suppressed", "rejected"]
State = Literal["pending", "delivered", "dead", "disabled", "expired", "cancelled", "skipped"]
# The cause of an attempt: a new event, a test event, the retry schedule, a manual retry, or a replay.
Trigger = Literal["event", "ping", "retry", "manual", "replay"]


class WireStruct(Struct, rename="camel", omit_defaults=True, gc=False):
    """Base class of the structs that are serialized to Kafka."""


class Event(WireStruct, kw_only=True, tag_field="kind", tag="event"):
    """An event, with the request body that is sent to receivers."""

    id: str
    kind: str = field(name="profile")
    owner: str  # "project:…", "organization:…" or "enterprise:…"
    type: str
    log_append_time: int = field(name="takenAt")  # the record's broker timestamp
    created_at: int  # the producer's timestamp
    body: Raw
    webhook_id: str | None = None  # the id in the request headers, if it differs from `id`
    policy: str | None = None
    subject: str | None = None  # the payment id or message key
    version: int | None = None  # the sequence number within `subject`
    actor: str | None = None
    scheduled: bool = False  # for an audit event, True if a schedule triggered the change
    # An operational event reports an endpoint's health. Delivering it must not emit another such event.
    is_operational: bool = field(name="notice", default=False)
    endpoint: str | None = None  # for a test event, the `internal_id` of the target endpoint
    record_id: str | None = None  # the producer-assigned id
    record_origin: str | None = field(name="source", default=None)  # the record's "partition:offset"
    # The W3C trace context of the last stage that processed the event, or None if the event is not traced.
    traceparent: str | None = None


# The fields that history stores, in the order of its columns.
STORED_EVENT_FIELDS = Event.__struct_fields__[: Event.__struct_fields__.index("traceparent")]


class RecordOutcome(WireStruct, kw_only=True, tag_field="kind", tag="receipt"):
    """The outcome of a record that produced no event."""

    id: str
    kind: str = field(name="profile")
    record_origin: str = field(name="source")
    outcome: Outcome
    reason: str
    message: str | None = None
    owner: str | None = None
    subject: str | None = None
    record_id: str | None = None
    source_position: str | None = None  # for a source's record, "name/topic/partition:offset"


class Delivery(WireStruct, kw_only=True):
    """An event to send to one endpoint. `skipped`, if set, is the reason why it is not sent."""

    id: str
    endpoint: str
    generation: int
    expires_at: int
    event: Event
    trigger: Trigger = "event"
    run: int = 0  # incremented by each manual retry or replay
    issued_at: int = 0  # when the manual retry or replay was requested; 0 for any other delivery
    skipped: str | None = None


class Recipient(Struct, array_like=True, omit_defaults=True, gc=False):
    """An endpoint's `internal_id`, its generation, and the reason for not sending to it, if any."""

    endpoint: str
    generation: int
    skipped: str | None = None


class DeliveryGroup(WireStruct, kw_only=True):
    """An item of the `deliveries` topic: one event and its recipients.

    The recipients are in `endpoints`, unless `endpoint` names a single recipient.
    """

    event: Event
    expires_at: int
    endpoints: list[Recipient] = []
    trigger: Trigger = "event"
    # A manual retry or a replay is written as a single `Delivery`. The fields below let that `Delivery` be
    # decoded as a `DeliveryGroup`.
    id: str | None = None
    endpoint: str | None = None
    generation: int = 0
    run: int = 0
    issued_at: int = 0
    skipped: str | None = None

    def get_recipients(self) -> list[Recipient]:
        return [Recipient(self.endpoint, self.generation, self.skipped)] if self.endpoint else self.endpoints

    def build_deliveries(self) -> list[Delivery]:
        return [
            Delivery(
                id=self.id or make_delivery_id(self.event.id, recipient.endpoint),
                endpoint=recipient.endpoint,
                generation=recipient.generation,
                expires_at=self.expires_at,
                event=self.event,
                trigger=self.trigger,
                run=self.run,
                issued_at=self.issued_at,
                skipped=recipient.skipped,
            )
            for recipient in self.get_recipients()
        ]


class Attempt(WireStruct, kw_only=True):
    """One HTTP request, with either the response's `status` or a human-readable `error`."""

    trigger: Trigger
    duration_ms: int
    status: int | None = None
    error: str | None = None
    peer: str | None = None
    format: str | None = None  # the endpoint's `body_format` at the time, which determines the request body
    response_body: str | None = None  # the start of a failed attempt's response, with secrets redacted
    is_exempt_host: bool = False  # True if `response_body` is from a host in TIDINGS_EGRESS_EXEMPT
    batch_id: str | None = None  # the request's `webhook-id`, if the body was a batch


class DeliveryUpdate(WireStruct, kw_only=True):
    """An entry of the sender's journal: a delivery's new state, and the attempt that caused it, if any."""

    id: str
    event: str
    endpoint: str
    generation: int
    at: int
    state: State
    attempts: int  # the number of attempts in this run; each manual retry or replay starts a new run
    run: int = 0
    reason: str | None = None
    next_at: int | None = None
    is_operational: bool = field(name="notice", default=False)
    attempt: Attempt | None = None
    # False if this update is excluded from the endpoint's health counters. A batch request produces one
    # update for each delivery, and only one of those updates is counted.
    is_counted: bool = True


class KafkaPosition(WireStruct):
    topic: str
    partition: int
    offset: int


class Reject(WireStruct, kw_only=True):
    """A record of the `rejects` topic. Its value is a single object, not an array.

    If the record came from a source, `source` is the source's name. In that case, `topic`, `partition` and
    `offset` locate the original record, and `input` locates the mapped record in the input topic.
    """

    topic: str
    partition: int
    offset: int
    code: str
    message: str
    value_base64: bytes
    source: str | None = None
    input: KafkaPosition | None = None
