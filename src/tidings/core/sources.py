"""Sources: the rules that map the records of an existing Kafka topic to records of one kind."""

from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from tidings.core.errors import InvalidRecordError
from tidings.core.filter_operators import StepLimitError
from tidings.core.filters import Document, Filter
from tidings.core.templates import OutputLimitError, Template

SourceStart = Literal["latest", "earliest"]

HELD_MESSAGE = "A database restore brought back an earlier definition. Check it, and save it again."

_encode = msgspec.json.Encoder().encode


class Source(Struct, frozen=True, kw_only=True):
    name: str
    topic: str  # the full name; the installation's topic prefix does not apply
    kind: str
    start: SourceStart = "latest"
    tombstones: bool = False  # if False, a record with a null value is skipped
    filter: str | None = None  # stored as JSON text, so that numbers lose no precision
    record: str  # a template, as JSON text
    # The fields below are set by storage.
    id: str = ""  # identifies the source's checkpoints; replaced when `topic` changes
    version: int = 1  # incremented by each change
    held: bool = False  # True if a database restore has reverted the definition; a held source is not read


class TopicOffsets(Struct, frozen=True):
    """Offsets by partition, and the ids of the cluster and the topic in which they are valid."""

    offsets: dict[int, int] = {}
    cluster_id: str | None = None
    topic_id: str | None = None


class TopicMetadata(NamedTuple):
    cluster_id: str | None
    topic_id: str | None  # None if the broker has no topic ids, as before Kafka 2.8
    partition_count: int


class SourceState(Struct, frozen=True):
    """A source's status, as reported by its readers. `reported_at` is None if there is no recent report."""

    lag: int | None  # the number of unread offsets, or None if it is unknown
    error: str | None  # the error that currently blocks reading, if any
    reported_at: int | None
    expired_count: int  # the number of offsets that Kafka deleted before the source read them


class TopicRecord(Struct, gc=False):
    """A decoded record of a source's topic: the input of the source's `filter` and `record`."""

    key: Raw  # JSON
    value: Raw  # JSON
    headers: dict[str, str | None]
    topic: str
    partition: int
    offset: int
    timestamp: int  # Unix time in milliseconds


class SourceMapper:
    """The compiled `filter` and `record` of a source. Raises `RequestError` if either is invalid."""

    def __init__(self, source: Source) -> None:
        self._filter = source.filter and Filter(source.filter, root_members=TopicRecord.__struct_fields__)
        self._template = Template(source.record, "record")

    def map_record(self, record: TopicRecord) -> bytes | None:
        """Return the JSON that `record` maps to, or None if the filter excludes it.

        Raises `InvalidRecordError` if the filter or the template exceeds a limit.
        """
        document = _encode(record)
        try:
            if self._filter and not self._filter.matches(Document(document)):
                return None
            return self._template.render(Raw(document))
        except (StepLimitError, OutputLimitError) as error:
            raise InvalidRecordError("INVALID_RECORD", str(error)) from None
