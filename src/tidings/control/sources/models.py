"""The request and response models of sources."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, field

from tidings.control.models import Request, Response
from tidings.core.sources import SourceStart
from tidings.kinds.registry import KindName

NULL = Raw(b"null")

_INPUT = "`{key, value, headers, topic, partition, offset, timestamp}`"
Topic = Annotated[str, Meta(description="The full name of an existing Kafka topic.", examples=["orders"])]
Start = Annotated[SourceStart, Meta(description="Where a new source, or one whose topic changes, begins.")]
Tombstones = Annotated[bool, Meta(description="If true, records with a null value are mapped, not skipped.")]
SourceFilter = Annotated[Raw, Meta(description=f"A filter over {_INPUT}, or null.")]
RecordTemplate = Annotated[Raw, Meta(description=f"A template over {_INPUT} that yields a record of `kind`.")]
SourceStateName = Literal["running", "pending", "waiting", "held"]


class SourceFields(Request, kw_only=True):
    topic: Topic
    kind: KindName
    start: Start = "latest"
    tombstones: Tombstones = False
    filter: SourceFilter = field(default_factory=lambda: NULL)
    record: RecordTemplate


class SourceStatus(Response, kw_only=True):
    name: str
    topic: Topic
    kind: str
    state: Annotated[
        SourceStateName,
        Meta(description="`pending` means that no sequencer has reported on the source in the last minute."),
    ]
    error: Annotated[str | None, Meta(description="Why the source is `waiting` or `held`.")]
    lag: Annotated[int | None, Meta(description="The number of unread offsets, or null if it is unknown.")]
    expired_offsets: Annotated[int, Meta(description="How many offsets Kafka deleted before they were read.")]


class Source(SourceStatus, kw_only=True):
    start: Start
    tombstones: Tombstones
    filter: SourceFilter
    record: RecordTemplate
    version: Annotated[int, Meta(description="Incremented by each change.")]


class SourcePreviewItem(Response):
    partition: int
    offset: int
    outcome: Literal["mapped", "filtered", "rejected"]
    reason: Annotated[str | None, Meta(description="Why the record is filtered or rejected.")] = None
    code: Annotated[str | None, Meta(description="A rejected record's error code.")] = None
    id: Annotated[str | None, Meta(description="A mapped record's id, from `record` or its position.")] = None
    record: Annotated[Raw, Meta(description="The template's output, or null if there is none.")] = field(
        default_factory=lambda: NULL
    )
    input: Annotated[Raw, Meta(description=f"{_INPUT}, or null if the record was not decoded.")] = field(
        default_factory=lambda: NULL
    )


class SourcePreview(Response):
    items: Annotated[list[SourcePreviewItem], Meta(description="The topic's last records, oldest first.")]
