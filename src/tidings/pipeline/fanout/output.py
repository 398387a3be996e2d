"""Writes routed events to the `deliveries` topic."""

from collections.abc import Iterable

import msgspec

from tidings.core.events import DeliveryGroup
from tidings.kafka.buffered_producer import BufferedProducer

# In a delivery group, each endpoint after the first counts as this many bytes toward
# MAX_AGGREGATED_RECORD_BYTES. This weight limits a record to about 330 deliveries. The limit is needed
# because a sender loads all of a record's deliveries into memory at once.
RECIPIENT_WEIGHT_BYTES = 400

_encode = msgspec.json.Encoder().encode


def send_delivery_groups(producer: BufferedProducer, groups: Iterable[tuple[int, DeliveryGroup]]) -> None:
    """Buffer each (partition, group) of `groups`."""
    for partition, group in groups:
        extra_weight_bytes = RECIPIENT_WEIGHT_BYTES * (len(group.endpoints) - 1)
        producer.send_aggregated("deliveries", partition, _encode(group), extra_weight_bytes)
