"""Builds the body and the headers of the HTTP request for one event, or for a batch of events."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from tidings.core.config import Endpoint
from tidings.core.endpoint_options import EndpointOptions
from tidings.core.events import Event
from tidings.core.ids import make_batch_id
from tidings.core.kind import Kind
from tidings.core.signing import Credentials
from tidings.core.templates import OutputLimitError
from tidings.pipeline.sender.scheduler.batching import MAX_BATCH_BYTES

BATCH_TYPE = "batch"  # the event type of a batch, for the formats that send the type in a header


class InvalidEventError(Exception):
    """No request can be built for the event at `index`. `reason` is the delivery's reason code."""

    def __init__(self, index: int, reason: str = "invalid_event") -> None:
        self.index, self.reason = index, reason


class Payload(msgspec.Struct, gc=False):
    body: bytes
    event: Event  # used to build the headers; for a batch, a copy of the first event with the batch's id
    event_count: int


def render_payload(kind: Kind, options: EndpointOptions, event: Event, index: int = 0) -> Payload:
    """Render a single event. If that fails, raise `InvalidEventError` with the given `index`."""
    try:
        return Payload(kind.render_body(event, options), event, 1)
    except OutputLimitError as error:
        raise InvalidEventError(index, "template_output_too_large") from error
    except (KeyError, ValueError, msgspec.DecodeError) as error:  # a malformed event from Kafka
        raise InvalidEventError(index) from error


def render_batch_payload(kind: Kind, options: EndpointOptions, events: Sequence[Event]) -> Payload:
    """Render the longest prefix of `events` that fits in one request. Raises `InvalidEventError`.

    The first event is always included.
    """
    items: list[bytes] = []
    byte_count = 1  # the opening bracket; each item adds one byte for a comma or the closing bracket
    for index, event in enumerate(events):
        item = render_payload(kind, options, event, index).body
        byte_count += len(item) + 1
        if items and byte_count > MAX_BATCH_BYTES:
            break
        items.append(item)
    # Two batches have the same id only if they contain the same events, so a receiver can deduplicate by id.
    batch_id = make_batch_id(event.id for event in events[: len(items)])
    batch_event = replace(events[0], id=batch_id, webhook_id=None, type=BATCH_TYPE)
    return Payload(b"[%b]" % b",".join(items), batch_event, len(items))


def build_headers(
    kind: Kind, payload: Payload, endpoint: Endpoint, credentials: Credentials, now: int
) -> dict[str, str]:
    """Raises `InvalidEventError`."""
    options, secrets = endpoint.options, credentials.get_active_secrets(now)
    try:
        headers = kind.build_headers(payload.event, endpoint, secrets, now // 1000, payload.body)
    except (KeyError, ValueError) as error:
        raise InvalidEventError(0) from error
    if options.batch and options.format and (content_type := kind.formats[options.format].batch_content_type):
        headers["Content-Type"] = content_type
    return credentials.headers | headers if credentials.headers else headers
