"""Converts a decoded record of a source's topic to a validated record of the source's kind."""

from contextlib import suppress
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from tidings.core.envelopes import unwrap_record
from tidings.core.errors import InvalidRecordError
from tidings.core.kind import Kind
from tidings.core.record_ids import OWNER_AND_SUBJECT_MEMBERS, extract_record_ids
from tidings.core.records import RecordOrigin
from tidings.core.sources import Source, SourceMapper, TopicRecord
from tidings.core.templates import OutputLimitError, Template

MISSING_ID_MESSAGE = "`id` is required, because a record's position differs in a mirrored topic."


def _compile_id_templates(template_text: str) -> dict[str, Template]:
    """Return a separate template for each owner or subject member that `template_text` can output.

    Each returned template renders the member's value inside a one-item array.
    """
    members: dict[str, Raw] | list[Raw] | str = msgspec.json.decode(
        template_text, type=dict[str, Raw] | list[Raw] | str
    )
    if isinstance(members, dict):
        return {
            name: Template(f"[{bytes(members[name]).decode()}]")
            for name in OWNER_AND_SUBJECT_MEMBERS
            if name in members
        }
    if isinstance(members, list) or not (
        members.startswith("{{") and members.count("{{") == 1 and members.endswith("}}")
    ):
        return {}
    path = members[2:-2].strip().removeprefix(".")  # the whole record is one placeholder
    return {
        name: Template(msgspec.json.encode([f"{{{{{path}['{name}']}}}}"]).decode())
        for name in OWNER_AND_SUBJECT_MEMBERS
    }


class MappedRecord(Struct, gc=False):
    value: bytes  # the output of the template
    id: str | None = None  # the id in `value`, or else an id derived from the record's partition and offset
    is_position_id: bool = False  # True if `value` has no id, so `id` belongs in the Kafka `id` header
    stream: str | None = None  # determines the partition; see `ParsedRecord.stream`
    error: InvalidRecordError | None = None  # set if the kind rejects `value`


class SourceConverter:
    """Converts one source's records.

    The constructor raises `RequestError` if `source.filter` or the template `source.record` is invalid.
    """

    def __init__(self, source: Source, kind: Kind) -> None:
        self._mapper, self._kind, self._includes_tombstones = SourceMapper(source), kind, source.tombstones
        self._id_templates = _compile_id_templates(source.record)
        self._id_prefix = source.name.replace(".", "_")  # an audit `uid` cannot contain a period
        self._checksum_seed = crc32(f"{source.name} {source.topic} ".encode())

    def is_skipped_tombstone(self, value: bytes | None) -> bool:
        """Return True if the source skips a Kafka record with `value`. Call before decoding the record."""
        return value is None and not self._includes_tombstones

    def convert_record(self, record: TopicRecord) -> MappedRecord | None:
        """Return the result of mapping `record`, or None if the filter excludes it.

        Raises `InvalidRecordError` if the filter or the template exceeds a limit.
        """
        if (value := self._mapper.map_record(record)) is None:
            return None
        position_id = self._build_position_id(record) if self._kind.allows_position_ids else None
        try:
            # The origin is not `internal`, so reserved types and the engine's own records are rejected.
            parsed = self._kind.parse_record(unwrap_record(value), RecordOrigin(0, 0, 0, position_id))
        except InvalidRecordError as error:
            return MappedRecord(value, position_id, position_id is not None, error=error)
        if parsed.id is None:
            return MappedRecord(value, error=InvalidRecordError("INVALID_RECORD", MISSING_ID_MESSAGE))
        return MappedRecord(value, parsed.id, parsed.id == position_id, parsed.stream)

    def find_owner_and_subject(self, record: TopicRecord) -> tuple[str | None, str | None]:
        """Return the owner and subject that `record` maps to, even if the whole template exceeds a limit."""
        document, members = Raw(msgspec.json.encode(record)), {}
        for name, template in self._id_templates.items():
            with suppress(OutputLimitError):
                members[name] = Raw(template.render(document)[1:-1])
        owner, subject, _ = extract_record_ids(msgspec.json.encode(members))
        return owner, subject

    def _build_position_id(self, record: TopicRecord) -> str:
        """Return an id that consists of the source name, the position of `record` and a checksum.

        The checksum distinguishes records that have the same offset in a recreated or different topic.
        """
        checksum = crc32(record.value, crc32(b"%d " % record.timestamp, self._checksum_seed))
        return f"{self._id_prefix}:{record.partition}:{record.offset}:{checksum:08x}"
