"""Decoders for the aggregated records (JSON arrays) of the internal topics."""

from collections.abc import Callable, Sequence

import structlog
from msgspec import DecodeError, Struct
from msgspec.json import Decoder

from tidings.core.events import Delivery, DeliveryGroup, DeliveryUpdate, Event, RecordOutcome
from tidings.core.format_version import reject_newer_format
from tidings.kafka.item_validation import (
    contains_nul,
    is_valid_delivery_group,
    is_valid_delivery_update,
    is_valid_event,
)

log = structlog.get_logger()


def _build_decoder[T: Struct](
    topic: str, decoder: Decoder[list[T]], is_valid: Callable[[T], bool]
) -> Callable[[bytes], list[T]]:
    """Return a decoder for `topic` that logs and skips malformed records and items.

    The decoder ignores unknown members, and raises ConfigurationError for a record of a newer format.
    """

    def decode_record(value: bytes) -> list[T]:
        try:
            items = decoder.decode(value)
        except DecodeError, UnicodeDecodeError, RecursionError:
            reject_newer_format(topic, value)
            log.error("skipping a record that Tidings did not write", topic=topic, bytes=len(value))
            return []
        valid_items = list(filter(is_valid, items))
        if b"\\u0000" in value:
            valid_items = [item for item in valid_items if not contains_nul(item)]
        if skipped_count := len(items) - len(valid_items):
            log.error("skipping malformed items", topic=topic, count=skipped_count)
        return valid_items

    return decode_record


decode_events = _build_decoder("events", Decoder(list[Event | RecordOutcome]), is_valid_event)
decode_delivery_groups = _build_decoder("deliveries", Decoder(list[DeliveryGroup]), is_valid_delivery_group)
decode_attempts = _build_decoder("attempts", Decoder(list[DeliveryUpdate]), is_valid_delivery_update)


def decode_deliveries(value: bytes) -> list[Delivery]:
    return [delivery for group in decode_delivery_groups(value) for delivery in group.build_deliveries()]


DECODERS: dict[str, Callable[[bytes], Sequence[Event | RecordOutcome | Delivery | DeliveryUpdate]]] = {
    "events": decode_events,
    "deliveries": decode_deliveries,
    "attempts": decode_attempts,
}
