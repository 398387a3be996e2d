"""Decodes a Kafka record to the `TopicRecord` that a source maps."""

from collections.abc import Iterable
from contextlib import suppress

from aiokafka import ConsumerRecord
from msgspec import Raw

from tidings.core.errors import InvalidRecordError, UnavailableError
from tidings.core.json_text import JSON_NULL
from tidings.core.sources import TopicRecord
from tidings.kafka.oversized import check_record_size
from tidings.registry.cache import Failure, Lookup, SchemaCache
from tidings.registry.client import open_registry_client
from tidings.registry.cursor import PayloadError
from tidings.registry.framing import KEY_HEADER, VALUE_HEADER, format_schema_id, is_plausible_id, parse_frame
from tidings.registry.plain import decode_plain_json, decode_plain_key, decode_text
from tidings.settings import Settings


class RecordDecoder:
    """Caches schemas, but keeps no connection open. Concurrent tasks may share one instance."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_registry = bool(settings.schema_registry_url)
        self._cache = SchemaCache(settings)

    async def check_registry(self) -> None:
        """Raise `UnavailableError` if a registry is configured and is down or refuses the login."""
        if self._has_registry:
            async with open_registry_client(self._settings) as client:
                await client.check_access()

    async def load_schemas(self, records: Iterable[ConsumerRecord]) -> None:
        """Fetch the schemas that `records` need. Does not yield to the event loop if all are cached.

        Raises `UnavailableError` if a schema cannot be fetched now. The caller must then retry, and must not
        reject any record.
        """
        lookups: dict[Lookup, None] = {}
        for record in records:
            key, value = record.key, record.value
            if record.headers or (value and value[0] <= 1) or (key and key[0] <= 1):
                try:
                    for frame in self._find_value_frame(record), self._find_key_frame(record):
                        if frame:
                            lookups[frame[0]] = None
                except InvalidRecordError:
                    pass  # `decode_record` raises it again
        if lookups:
            await self._cache.load_results(lookups)

    def decode_record(self, record: ConsumerRecord) -> TopicRecord:
        """Decode `record` with the cached schemas. Raises `InvalidRecordError` if `record` is invalid.

        Raises `UnavailableError` if a schema is not cached. The caller must then call `load_schemas`.
        """
        check_record_size(record)
        headers = record.headers
        return TopicRecord(
            self._decode_key(record),
            self._decode_value(record),
            {name: None if data is None else decode_text(data) for name, data in headers} if headers else {},
            record.topic,
            record.partition,
            record.offset,
            record.timestamp,
        )

    def _decode_value(self, record: ConsumerRecord) -> Raw:
        if (value := record.value) is None:
            return JSON_NULL
        if (record.headers or (value and value[0] <= 1)) and (frame := self._find_value_frame(record)):
            return self._decode_body(*frame, "value")
        return decode_plain_json(value)

    def _decode_key(self, record: ConsumerRecord) -> Raw:
        if (key := record.key) is None:
            return JSON_NULL
        if len(key) < record.serialized_key_size:
            message = f"The key is {record.serialized_key_size} bytes; the limit is {len(key)}."
            raise InvalidRecordError("RECORD_TOO_LARGE", message)
        if (record.headers or (key and key[0] <= 1)) and (frame := self._find_key_frame(record)):
            if frame[0].key_topic is None:
                return self._decode_body(*frame, "key")
            with suppress(InvalidRecordError):  # if decoding fails, treat the key as plain data
                return self._decode_body(*frame, "key")
        return decode_plain_key(key)

    def _find_value_frame(self, record: ConsumerRecord) -> tuple[Lookup, bytes] | None:
        if record.value is None or not (frame := parse_frame(record.value, record.headers, VALUE_HEADER)):
            return None
        # Without a registry, an implausible id is treated as binary data, so the record is rejected.
        # Otherwise the record would block the source until a registry is configured.
        if frame.is_in_header or self._has_registry or is_plausible_id(frame.schema_id):
            return Lookup(frame.schema_id), frame.body
        return None

    def _find_key_frame(self, record: ConsumerRecord) -> tuple[Lookup, bytes] | None:
        if record.key is None or not (frame := parse_frame(record.key, record.headers, KEY_HEADER)):
            return None
        if frame.is_in_header:
            return Lookup(frame.schema_id), frame.body
        if self._has_registry and is_plausible_id(frame.schema_id):
            return Lookup(frame.schema_id, record.topic), frame.body
        return None

    def _decode_body(self, lookup: Lookup, body: bytes, part: str) -> Raw:
        result = self._cache.get_result(lookup)
        if result is None:
            raise UnavailableError(f"Schema {format_schema_id(lookup.schema_id)} is not loaded.")
        if isinstance(result, Failure):
            problem, reason = "cannot be decoded with", result.reason
        else:
            try:
                return result(body)
            except PayloadError as error:
                problem, reason = "does not match", str(error)
        message = f"The {part} {problem} schema {format_schema_id(lookup.schema_id)}: {reason}."
        raise InvalidRecordError("INVALID_RECORD", message)
