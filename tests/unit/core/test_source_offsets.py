"""Where a source resumes, and when its offsets stop being comparable."""

import pytest
from msgspec.structs import replace

from tidings.core.errors import ConfigurationError
from tidings.core.source_offsets import LogPosition, compute_epoch, resolve_position
from tidings.core.sources import Source, TopicMetadata

STORED = LogPosition(10, "cluster", "topic")


@pytest.mark.parametrize(
    ("topic_id", "start_offset", "end_offset", "expected"),
    [
        ("topic", 10, 10, STORED),
        ("topic", 13, 20, replace(STORED, next_offset=13, expired_count=3)),
        ("topic", 0, 8, replace(STORED, next_offset=8, reset_count=1)),
        ("recreated", 0, 20, LogPosition(0, "cluster", "recreated", 1)),
        ("recreated", 2, 20, LogPosition(2, "cluster", "recreated", 1, 2)),
        (None, 0, 20, STORED),
        (None, 0, 8, replace(STORED, next_offset=0, reset_count=1)),
    ],
)
def test_a_position_follows_its_log(topic_id, start_offset, end_offset, expected):
    assert (
        resolve_position(STORED, TopicMetadata("cluster", topic_id, 1), start_offset, end_offset) == expected
    )


def test_a_new_partition_adopts_the_ids():
    metadata = TopicMetadata("cluster", "topic", 2)
    assert resolve_position(LogPosition(0), metadata, 0, 5) == LogPosition(0, "cluster", "topic")


def test_an_offset_of_another_cluster_is_refused():
    with pytest.raises(ConfigurationError, match="belong to Kafka cluster cluster, not mirror"):
        resolve_position(STORED, TopicMetadata("mirror", "other", 1), 0, 20)


def test_the_epoch_changes_with_everything_that_could_move_a_record_to_another_partition():
    source = Source(name="orders", topic="orders", kind="messages", record="{}", id="1")
    epoch = compute_epoch(source, STORED, 4)
    assert (
        compute_epoch(replace(source, version=2, start="earliest"), replace(STORED, next_offset=3), 4)
        == epoch
    )
    changes = {"id": "2", "kind": "audit", "tombstones": True, "filter": "{}", "record": "[]"}
    other_epochs = [
        *(compute_epoch(replace(source, **{name: value}), STORED, 4) for name, value in changes.items()),
        compute_epoch(source, replace(STORED, topic_id="other"), 4),
        compute_epoch(source, replace(STORED, reset_count=1), 4),
        compute_epoch(source, STORED, 8),
    ]
    assert epoch not in other_epochs
