"""Reads the `markers` topic, separating markers from invalid records."""

from typing import NamedTuple

from tidings.core.format_version import reject_newer_format
from tidings.core.marker_validation import parse_marker
from tidings.core.markers import Marker
from tidings.core.offsets import PartitionId
from tidings.kafka.reader import open_reader
from tidings.settings import Settings


class InvalidRecord(NamedTuple):
    offset: int
    reason: str


class MarkerTopicContents(NamedTuple):
    markers: list[Marker]
    invalid_records: list[InvalidRecord]
    timestamps: list[int]  # the timestamp of every record that was read, including invalid records


async def read_marker_topic(settings: Settings, since: int = 0) -> MarkerTopicContents:
    """Read the topic from the first record whose timestamp is at least `since`.

    If several records have the same marker id, the first record is used. The exception is a `cancel` marker:
    a later record that sets `withdrawn_at` replaces the original.
    """
    markers: dict[str, Marker] = {}
    invalid_records, timestamps = [], []
    async with open_reader(settings) as reader:
        async for records in reader.read_since({PartitionId("markers", 0): since}):
            for record in records:
                timestamps.append(record.timestamp)
                try:
                    marker = parse_marker(record.value)
                except ValueError as error:
                    reject_newer_format("markers", record.value or b"")
                    invalid_records.append(InvalidRecord(record.offset, str(error)))
                    continue
                original = markers.setdefault(marker.id, marker)
                if original.action == "cancel" and original.withdrawn_at is None and marker.withdrawn_at:
                    markers[marker.id] = marker
    return MarkerTopicContents(list(markers.values()), invalid_records, timestamps)
