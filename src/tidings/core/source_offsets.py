"""Rules for a source's offset in one partition of its topic."""

from msgspec import Struct
from msgspec.structs import replace

from tidings.core.errors import ConfigurationError
from tidings.core.ids import hash_parts
from tidings.core.sources import Source, TopicMetadata


class LogPosition(Struct, frozen=True):
    """An offset, with the ids of the cluster and topic that it belongs to. An unknown id is None."""

    next_offset: int
    cluster_id: str | None = None
    topic_id: str | None = None
    reset_count: int = 0  # incremented each time the topic is recreated or the partition is truncated
    expired_count: int = 0  # the number of offsets that Kafka deleted before they were read


def resolve_position(
    stored: LogPosition, metadata: TopicMetadata, start_offset: int, end_offset: int
) -> LogPosition:
    """Return the position from which to read a partition that holds `start_offset` to `end_offset`.

    Raises ConfigurationError if `stored` is from another cluster. A mirrored topic has different offsets and
    a different topic id. Without the error, the source would read that topic again from its start.
    """
    if stored.cluster_id and metadata.cluster_id and stored.cluster_id != metadata.cluster_id:
        raise ConfigurationError(
            f"The source's offsets belong to Kafka cluster {stored.cluster_id}, not {metadata.cluster_id}."
            " Delete the source and create it again."
        )
    has_topic_ids = bool(stored.topic_id and metadata.topic_id)
    offset, reset_count = stored.next_offset, stored.reset_count
    if has_topic_ids and stored.topic_id != metadata.topic_id:  # the topic was recreated
        offset, reset_count = 0, reset_count + 1
    elif offset > end_offset:  # the log was truncated; without topic ids, assume that it was recreated
        offset, reset_count = end_offset if has_topic_ids else 0, reset_count + 1
    return replace(
        stored,
        next_offset=max(offset, start_offset),
        cluster_id=metadata.cluster_id or stored.cluster_id,
        topic_id=metadata.topic_id or stored.topic_id,
        reset_count=reset_count,
        expired_count=stored.expired_count + max(start_offset - offset, 0),
    )


def compute_epoch(source: Source, position: LogPosition, partition_count: int) -> int:
    """Return a hash of everything that determines the tenant and input partition that an offset maps to.

    The hash is called an epoch. Within one epoch, each input partition gets the same records in offset order,
    even if the source topic is read again. The sequencer can therefore detect a duplicate by its offset.
    """
    definition = source.id, source.kind, source.tombstones, source.filter, source.record
    log_identity = position.topic_id, position.reset_count
    return int.from_bytes(hash_parts(repr((definition, log_identity, partition_count)))[:6])
