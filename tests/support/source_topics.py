"""A topic that is not the engine's own, and the sources that read it."""

import asyncio
import json
from contextlib import suppress

from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewPartitions, NewTopic

from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.core.sources import Source
from tidings.kafka import clients
from tidings.kafka.source_topics import (
    TopicNotFoundError,
    describe_topic,
    open_source_consumer,
    read_start_offsets,
)
from tidings.storage import sources
from tidings.storage.config_cache import config_transaction


class SourceTopic:
    """On exit, deletes the topic and the sources that `put_source` created."""

    def __init__(self, engine, partition_count=2, replica_count=1, **config):
        self.engine, self.name = engine, make_unique_id("orders")
        self._partition_count, self._replica_count, self._config = partition_count, replica_count, config
        self._source_names = set()

    async def __aenter__(self):
        await self.create()
        return self

    async def __aexit__(self, *_):
        with suppress(Exception):  # a test may have left its own servers stopped
            async with config_transaction(self.engine.db) as tx:
                for name in self._source_names:
                    await sources.delete_source(tx, name)
            await self.delete()

    async def create(self):
        async with clients.open_admin_client(self.engine.settings) as admin:
            topic = NewTopic(
                self.name, self._partition_count, self._replica_count, topic_configs=self._config
            )
            [(_, error_code, message, *_)] = (await admin.create_topics([topic])).topic_errors
        assert error_code == 0, message
        await self._wait_for_partition_count(self._partition_count)

    async def add_partition(self):
        self._partition_count += 1
        async with clients.open_admin_client(self.engine.settings) as admin:
            await admin.create_partitions({self.name: NewPartitions(self._partition_count)})
        await self._wait_for_partition_count(self._partition_count)

    async def delete(self):
        async with clients.open_admin_client(self.engine.settings) as admin:
            await admin.delete_topics([self.name])
        await self._wait_for_partition_count(0)

    async def get_partition_count(self):
        async with open_source_consumer(self.engine.settings) as consumer:
            with suppress(TopicNotFoundError):
                return (await describe_topic(consumer, self.name)).partition_count
        return 0

    async def _wait_for_partition_count(self, expected_count):
        async def has_expected_count():
            return await self.get_partition_count() == expected_count

        await wait_until(has_expected_count)

    async def produce(self, *values, **options):
        """Each value is bytes, None, or a value to encode as JSON."""
        encoded = [
            value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
            for value in values
        ]
        async with AIOKafkaProducer(
            bootstrap_servers=self.engine.brokers,
            enable_idempotence=True,
            compression_type="zstd",
            max_request_size=1 << 26,
        ) as producer:
            options = {"key": b"key", "partition": 0} | options
            await asyncio.gather(*[await producer.send(self.name, value, **options) for value in encoded])

    async def put_source(self, record, name=None, kind="messages", filter=None, **members):
        """Stores a source of this topic without the API, and returns it."""
        source = Source(
            name=name or self.name,
            topic=self.name,
            kind=kind,
            record=json.dumps(record),
            filter=filter and json.dumps(filter),
            **members,
        )
        self._source_names.add(source.name)
        start_offsets = await read_start_offsets(self.engine.settings, self.name, source.start)
        async with config_transaction(self.engine.db) as tx:
            return await sources.put_source(tx, source, start_offsets)

    async def get_state(self, name=None):
        return (await sources.get_source_states(self.engine.db))[name or self.name]

    async def wait_until_read(self, name=None):
        """Waits until a sequencer reports that the source has no lag."""

        async def is_caught_up():
            return (await self.get_state(name)).lag == 0

        await wait_until(is_caught_up)
