"""Maps a topic's last records as the source stage would, without saving or publishing anything."""

import msgspec
from aiokafka import ConsumerRecord, TopicPartition
from msgspec import Raw

from tidings.control.sources.definition import build_definition, require_readable_topic
from tidings.control.sources.models import SourceFields, SourcePreview, SourcePreviewItem
from tidings.core.errors import InvalidRecordError
from tidings.core.filters import Document, Filter
from tidings.core.source_records import SourceConverter
from tidings.core.sources import Source
from tidings.kafka.source_topics import describe_topic, open_source_consumer
from tidings.kafka.tail import read_last_records
from tidings.kinds.registry import KINDS
from tidings.registry.decoder import RecordDecoder
from tidings.runtime import Runtime

MAX_PREVIEW_RECORDS = 10


async def preview_source(runtime: Runtime, name: str, fields: SourceFields) -> SourcePreview:
    """Apply the source definition `fields` to the last MAX_PREVIEW_RECORDS records, and return the outcomes.

    Raises `RequestError` if the definition is invalid or its topic is missing or forbidden. Raises
    `UnavailableError` if Kafka or the schema registry fails.
    """
    settings = runtime.settings
    source = build_definition(settings.topic_prefix, name, fields)
    async with require_readable_topic(settings, source.topic), open_source_consumer(settings) as consumer:
        partition_count = (await describe_topic(consumer, source.topic)).partition_count
        partitions = [TopicPartition(source.topic, index) for index in range(partition_count)]
        records = await read_last_records(consumer, partitions, MAX_PREVIEW_RECORDS)
    decoder, converter = RecordDecoder(settings), SourceConverter(source, KINDS[source.kind])
    await decoder.load_schemas([item for item in records if not converter.is_skipped_tombstone(item.value)])
    return SourcePreview([_preview_record(source, decoder, converter, record) for record in records])


def _preview_record(
    source: Source, decoder: RecordDecoder, converter: SourceConverter, record: ConsumerRecord
) -> SourcePreviewItem:
    item = SourcePreviewItem(record.partition, record.offset, "filtered")
    if converter.is_skipped_tombstone(record.value):
        item.reason = "The value is null, and `tombstones` is false."
        return item
    try:
        decoded = decoder.decode_record(record)
        item.input = Raw(msgspec.json.encode(decoded))
        if (mapped := converter.convert_record(decoded)) is None:
            condition = Filter(source.filter or "{}").find_mismatch(Document(item.input))
            item.reason = f"The record fails the filter's condition `{condition}`."
            return item
        item.record = Raw(mapped.value)
        if mapped.error:
            raise mapped.error
        item.outcome, item.id = "mapped", mapped.id
    except InvalidRecordError as error:
        item.outcome, item.code, item.reason = "rejected", error.code, error.message
    return item
