"""The CloudEvents 1.0 JSON envelope of a message."""

from functools import lru_cache
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from tidings.core.clock import format_rfc3339
from tidings.core.config import split_owner
from tidings.core.events import Event

CONTENT_TYPE = "application/cloudevents+json"
BATCH_CONTENT_TYPE = "application/cloudevents-batch+json"

_encode = msgspec.json.Encoder().encode


class CloudEvent(Struct, kw_only=True, omit_defaults=True, gc=False):
    specversion: str
    id: str
    source: str
    type: str
    time: str
    subject: str | None = None
    # An extension attribute that holds the event's version within its `subject`. It is a string, because a
    # CloudEvents integer has only 32 bits. The standard `sequence` extension is not used, because it orders
    # all the events of a `source`.
    subjectsequence: str | None = None
    datacontenttype: str
    data: Raw


@lru_cache(maxsize=1024)
def _format_source(owner: str) -> str:
    return f"/projects/{quote(split_owner(owner)[1], safe='')}"


def wrap_data(event: Event, data: bytes) -> bytes:
    """Return the CloudEvent for `event`, with the JSON `data` as its payload."""
    return _encode(
        CloudEvent(
            specversion="1.0",
            id=event.id,
            source=_format_source(event.owner),
            type=event.type,
            time=format_rfc3339(event.log_append_time),
            subject=event.subject,
            subjectsequence=str(event.version) if event.version else None,
            datacontenttype="application/json",
            data=Raw(data),
        )
    )
