"""Reads the end offsets of the input topics.

When an endpoint is activated, these offsets determine the first events that it receives.
"""

import asyncio

import structlog
from aiokafka.errors import KafkaError

from tidings.core.activation import pack_offsets
from tidings.core.errors import TidingsError
from tidings.kafka import clients
from tidings.kinds.registry import KINDS
from tidings.settings import Settings

READ_TIMEOUT_SECONDS = 2.0

log = structlog.get_logger()


class EndOffsetReader:
    """Reads end offsets. Concurrent callers share one request, so only one Kafka client is open at a time."""

    def __init__(self, settings: Settings, partition_count: int) -> None:
        self._settings, self._partition_count = settings, partition_count
        self._lock = asyncio.Lock()
        # The read that has not yet acquired `_lock`. New callers share it, because a read that is already in
        # progress could return offsets from before their call.
        self._queued_read: asyncio.Task[dict[str, bytes]] | None = None

    async def read_offsets(self) -> dict[str, bytes]:
        """Return the packed end offsets of each input topic, or `{}` on error or timeout.

        The offsets are always read after this call begins.
        """
        if self._queued_read is None:
            self._queued_read = asyncio.create_task(self._run_queued_read())
        return await asyncio.shield(self._queued_read)

    async def _run_queued_read(self) -> dict[str, bytes]:
        async with self._lock:
            self._queued_read = None
            try:
                async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                    return await self._list_offsets()
            except (TimeoutError, KafkaError, TidingsError) as error:
                log.warning("cannot read end offsets, so activation uses timestamps", error=repr(error))
                return {}

    async def _list_offsets(self) -> dict[str, bytes]:
        partitions = {
            name: [
                clients.get_topic_partition(self._settings, (name, index))
                for index in range(self._partition_count)
            ]
            for name in KINDS
        }
        # Read the high watermark, because an open transaction holds back the last stable offset.
        async with clients.open_consumer(self._settings, isolation_level="read_uncommitted") as consumer:
            offsets = await consumer.end_offsets(
                [tp for topic_partitions in partitions.values() for tp in topic_partitions]
            )
        return {
            name: pack_offsets(offsets[tp] for tp in topic_partitions)
            for name, topic_partitions in partitions.items()
        }
