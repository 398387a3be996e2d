"""Converts a record of a source's topic to a record of an input topic."""

from dataclasses import fields
from zlib import crc32

from aiokafka import ConsumerRecord
from msgspec import Struct

from tidings.core.errors import InvalidRecordError, UnavailableError
from tidings.core.source_header import SOURCE_HEADER, Rejection, SourceHeader, encode_source_header
from tidings.core.source_records import MappedRecord, SourceConverter
from tidings.core.sources import Source, TopicRecord
from tidings.kafka.oversized import VALUE_PREFIX_BYTES
from tidings.kafka.reader import Record
from tidings.kafka.topology import get_partition
from tidings.kinds.registry import KINDS
from tidings.pipeline.sequencer.parser import MAX_LABEL_BYTES, to_invalid_record_error
from tidings.pipeline.sequencer.sources.context import PartitionOwnership
from tidings.registry.decoder import RecordDecoder
from tidings.telemetry import tracing


class OutputRecord(Struct, gc=False):
    partition: int
    key: bytes | None
    value: bytes
    headers: list[tuple[str, bytes]]
    outcome: str


class OutputBuilder:
    """Converts the records of `source`. The constructor raises `RequestError` if `source` is invalid.

    `epochs` maps each assigned partition to its epoch (see `source_offsets.compute_epoch`).
    """

    def __init__(
        self, source: Source, decoder: RecordDecoder, ownership: PartitionOwnership, epochs: dict[int, int]
    ) -> None:
        self._source, self._decoder, self._epochs = source, decoder, epochs
        self._converter = SourceConverter(source, KINDS[source.kind])
        self._partition_count = ownership.partition_count
        # The input partition of a record that has no stream.
        self._default_partitions = {
            partition: ownership.get_input_partition(source, partition) for partition in epochs
        }

    def select_records(self, records: list[Record]) -> list[Record]:
        """Return `records` without the skipped tombstones, which `build_output` does not decode."""
        return [record for record in records if not self._converter.is_skipped_tombstone(record.value)]

    def build_output(self, record: Record) -> OutputRecord | None:
        """Return None if the source skips `record`. Raises UnavailableError if a schema is not loaded.

        A record that cannot be mapped also has an output, which the sequencer turns into a reject. Rejects
        are therefore deduplicated, erased and exported like those of any other producer.
        """
        if self._converter.is_skipped_tombstone(record.value):
            return None
        decoded = None
        try:
            mapped = self._converter.convert_record(decoded := self._decoder.decode_record(record))
        except UnavailableError:
            raise
        except Exception as cause:
            error = to_invalid_record_error(cause)
            rejection = Rejection(error.code, error.message, *self._find_owner_and_subject(record, decoded))
            return self._wrap_record(
                record, MappedRecord((record.value or b"")[:VALUE_PREFIX_BYTES]), rejection
            )
        if mapped is None:
            return None
        if mapped.error:
            return self._wrap_record(record, mapped, Rejection(mapped.error.code, mapped.error.message))
        return self._wrap_record(record, mapped, None)

    def _wrap_record(self, record: Record, mapped: MappedRecord, rejection: Rejection | None) -> OutputRecord:
        source, partition, value = self._source, record.partition, mapped.value
        header = SourceHeader(
            source.name,
            source.topic,
            partition,
            record.offset,
            self._epochs[partition],
            crc32(value),
            rejection,
        )
        headers = [(SOURCE_HEADER, encode_source_header(header))]
        if mapped.is_position_id and mapped.id:
            headers.append(("id", mapped.id.encode()))
        if tracing.propagated_headers and record.headers:
            headers += [
                (name, data)
                for name, data in dict(record.headers).items()
                if name in tracing.propagated_headers and data and len(data) <= MAX_LABEL_BYTES
            ]
        if rejection:
            key = record.key and record.key[:MAX_LABEL_BYTES]
            return OutputRecord(self._default_partitions[partition], key, value, headers, "rejected")
        if (stream := mapped.stream) is None:
            return OutputRecord(self._default_partitions[partition], None, value, headers, "mapped")
        return OutputRecord(
            get_partition(stream, self._partition_count), stream.encode(), value, headers, "mapped"
        )

    def _find_owner_and_subject(
        self, record: Record, decoded: TopicRecord | None
    ) -> tuple[str | None, str | None]:
        """Return the owner and subject of a rejected `record`.

        If decoding failed (`decoded` is None), `record` is decoded again without its value.
        """
        members = {field.name: getattr(record, field.name) for field in fields(ConsumerRecord)}
        try:
            decoded = decoded or self._decoder.decode_record(ConsumerRecord(**members | {"value": None}))
        except UnavailableError, InvalidRecordError:
            return None, None
        return self._converter.find_owner_and_subject(decoded)
