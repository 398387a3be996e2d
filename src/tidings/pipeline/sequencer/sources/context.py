"""The state that the sources share with the sequencer in the same process.

A source has no consumer group. Each partition of its topic is assigned to one partition of the `messages`
topic. The sequencer that owns that `messages` partition reads the source's partition. So a source needs no
group ACL, and changing a source causes no rebalance.
"""

import asyncio
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from zlib import crc32

from tidings.core.sources import Source
from tidings.runtime import Runtime
from tidings.storage.checkpoints import Assignment
from tidings.storage.config_cache import ConfigCache
from tidings.storage.pool import Pool
from tidings.storage.pool_quota import limit_pool

if TYPE_CHECKING:
    from tidings.registry.decoder import RecordDecoder

OWNERSHIP_TOPIC = "messages"
MAX_CONNECTIONS = 2  # all sources together use at most this many connections of the sequencer's pool


class PartitionOwnership(NamedTuple):
    input_partitions: frozenset[int]  # the partitions of OWNERSHIP_TOPIC that this process owns
    partition_count: int

    def get_input_partition(self, source: Source, partition: int) -> int:
        """Return the partition of OWNERSHIP_TOPIC whose owner reads `partition` of `source`.

        The hash of `source.name` spreads single-partition topics over the sequencers.
        """
        return (crc32(source.name.encode()) + partition) % self.partition_count

    def select_partitions(self, source: Source, source_partition_count: int) -> list[int]:
        """Return the partitions of the topic of `source` that this process reads."""
        return [
            partition
            for partition in range(source_partition_count)
            if self.get_input_partition(source, partition) in self.input_partitions
        ]


class SourceContext:
    def __init__(self, runtime: Runtime, config_cache: ConfigCache) -> None:
        self.runtime, self.config_cache = runtime, config_cache
        self.assignment: Assignment | None = None  # the sequencer's latest assignment
        self.changed = asyncio.Event()  # set when the configuration or `assignment` has changed
        self.is_sequencer_caught_up = asyncio.Event()
        self._connection_permits = asyncio.Semaphore(MAX_CONNECTIONS)
        config_cache.on_change = lambda internal_ids: self.changed.set()

    @cached_property
    def decoder(self) -> RecordDecoder:
        from tidings.registry.decoder import RecordDecoder

        return RecordDecoder(self.runtime.settings)

    def create_pool_view(self) -> Pool:
        """Return a wrapper of the connection pool, for use by one task.

        All wrappers share the MAX_CONNECTIONS limit, so that blocked sources cannot exhaust the pool.
        """
        return limit_pool(self.runtime.pool, self._connection_permits)

    def set_assignment(self, assignment: Assignment | None) -> None:
        self.assignment = assignment
        self.changed.set()

    def get_ownership(self) -> PartitionOwnership:
        partition_ids = self.assignment.checkpoints if self.assignment else ()
        partitions = frozenset(partition for topic, partition in partition_ids if topic == OWNERSHIP_TOPIC)
        return PartitionOwnership(partitions, self.runtime.partitions)

    def get_sources(self) -> Mapping[str, Source]:
        """Return all sources by name, or {} if this process owns no partition of OWNERSHIP_TOPIC."""
        return self.config_cache.config.sources if self.get_ownership().input_partitions else {}
