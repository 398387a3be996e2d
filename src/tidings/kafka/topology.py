"""Loads the topics from `streams/topics.toml`, and maps keys to partitions."""

import tomllib
import uuid
from functools import cache, lru_cache
from importlib.resources import files

import msgspec
from aiokafka.partitioner import murmur2
from msgspec import Struct

# The input topics of each stage, in pipeline order.
STAGE_TOPICS = {
    "sequencer": ("payments", "audit", "messages"),
    "fanout": ("events",),
    "sender": ("deliveries",),
    "projector": ("events", "deliveries", "attempts"),
}
FANOUT_STAGE = "fanout"
FANOUT_TOPIC = "events"

MIN_INSYNC_REPLICAS = "min.insync.replicas"
# An owner's endpoints are assigned to partitions in groups of this size. A higher value would concentrate the
# load of an owner with many endpoints on one sender.
ENDPOINTS_PER_PARTITION = 32


class Topic(Struct, frozen=True):
    about: str
    key: str
    writers: list[str]
    readers: list[str]
    config: dict[str, str]
    partitions: int | None = None  # None means the installation's partition count
    # Roles that can start without read access to the topic, because only some of their requests read it.
    optional_readers: list[str] = []

    def build_config(self, replica_count: int) -> dict[str, str]:
        return self.config | {MIN_INSYNC_REPLICAS: "2" if replica_count >= 3 else "1"}


@cache
def load_topics() -> dict[str, Topic]:
    document = tomllib.loads(files("tidings").joinpath("streams/topics.toml").read_text("utf-8"))
    return {
        name: msgspec.convert(topic | {"config": document["defaults"] | topic.get("config", {})}, Topic)
        for name, topic in document["topics"].items()
    }


def compute_partition(key: str, partition_count: int) -> int:
    """Return the partition that the Java client's default partitioner assigns to `key`.

    `partition_count` must be the installation's stored count, not the count that the broker reports.
    """
    return int(murmur2(key.encode()) & 0x7FFFFFFF) % partition_count


get_partition = lru_cache(maxsize=1 << 15)(compute_partition)


def generate_endpoint_id(owner: str, endpoint_index: int, partition_count: int) -> str:
    """Return a random `internal_id` for an endpoint of `owner`. `endpoint_index` is zero-based.

    The id determines the endpoint's partition. Ids are chosen so that an owner's endpoints share a partition
    in groups of ENDPOINTS_PER_PARTITION. The `deliveries` topic stores an event's body once per partition
    that has a recipient, so the grouping makes that topic smaller.
    """
    target_partition = (
        compute_partition(owner, partition_count) + endpoint_index // ENDPOINTS_PER_PARTITION
    ) % partition_count
    while compute_partition(internal_id := str(uuid.uuid4()), partition_count) != target_partition:
        pass
    return internal_id
