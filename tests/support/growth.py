"""Producers, receivers and fault injection for the tests of partition growth."""

import asyncio
import json
import subprocess
from collections import defaultdict
from contextlib import asynccontextmanager
from zlib import crc32

from aiokafka import AIOKafkaProducer

from tests.support.engine import COMMAND
from tests.support.fault_injection import get_end_offsets
from tests.support.order_checker import OrderChecker, get_position
from tests.support.polling import assert_keys_in_order
from tests.support.waiting import wait_until
from tidings.core.markers import hash_identifier
from tidings.growth.routing import wait_for_fanout_exit
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.pipeline.fanout.deferred_ranges import get_first_position, hash_tenant
from tidings.runtime import Runtime
from tidings.storage import checkpoints
from tidings.storage.pool import transaction

KEYS = [f"key-{index}" for index in range(24)]


class Subscriber:
    """An endpoint's receiver. It fails every request while `is_failing`."""

    def __init__(self, receiver, *, is_failing=False):
        self.checker, self.is_failing, self.acknowledged = OrderChecker(), is_failing, set()
        self.mock_endpoint = receiver.create_endpoint(
            default_response=self.checker.wrap_response(self._respond)
        )

    def _respond(self, request):
        if not self.is_failing:
            self.acknowledged.add(get_position(request.json))
        return 500 if self.is_failing else 200

    async def assert_complete(self, steps):
        """Wait for versions 1 to `steps` of every key. Each must have one body: that of its step."""
        expected = {(key, step) for key in KEYS for step in range(1, steps + 1)}
        await wait_until(lambda: self.acknowledged >= expected, timeout=90)
        bodies = defaultdict(set)
        for request in self.mock_endpoint.requests:
            position = get_position(request.json)
            assert position[1] == request.json["data"]["step"]
            bodies[position].add(request.body)
        assert {position: len(versions) for position, versions in bodies.items()} == dict.fromkeys(
            expected, 1
        )


class StepProducer:
    """Publishes the next message and payment record of every key, using the topics' current partitions."""

    def __init__(self, engine, tenant):
        self._engine, self._tenant, self.step = engine, tenant, 0

    async def publish_steps(self, step_count=2):
        async with AIOKafkaProducer(bootstrap_servers=self._engine.brokers) as producer:
            for _ in range(step_count):
                self.step += 1
                await asyncio.gather(*[ack for key in KEYS async for ack in self._send(producer, key)])

    async def _send(self, producer, key):
        data, payment_type = {"step": self.step}, ("requires_attention", "submitted")[self.step % 2]
        for kind, record in (
            ("messages", self._tenant.build_message(key=key, data=data)),
            ("payments", self._tenant.build_payment(key, payment_type, data=data)),
        ):
            topic = self._engine.get_topic_name(kind)
            partition_count = len(await producer.partitions_for(topic))
            # Half of the keys use librdkafka's partitioner, and the others use Java's.
            partition = crc32(key.encode()) % partition_count if KEYS.index(key) % 2 else None
            yield await producer.send(topic, json.dumps(record).encode(), key.encode(), partition)


async def wait_for_stage(engine, stage, topic):
    end_offsets = await get_end_offsets(engine, topic)

    async def is_caught_up():
        stored = await checkpoints.read_checkpoints(engine.db, stage)
        return all(stored[key].next_offset >= end for key, end in end_offsets.items())

    await wait_until(is_caught_up, interval=0.2)


async def run_until_caught_up(engine, **topics_by_role):
    """Run only the given roles, and kill them once each has read its topics."""
    run = await engine.start(*topics_by_role)
    for stage, topics in topics_by_role.items():
        for topic in topics * 2:  # the second wait covers forwarded records
            await wait_for_stage(engine, stage, topic)
    run.kill()


async def defer_unread_work(engine, tenant):
    """In half of the partitions, store the unread work as the fan-out and the sender do for a burst."""
    owner, settings = f"project:{tenant.project}", engine.settings
    event_ends = await get_end_offsets(engine, "events")
    await wait_for_fanout_exit(Runtime(settings, engine.db, settings.partitions), event_ends)
    async with clients.open_admin_client(settings) as admin:
        committed = await kafka_admin.get_group_offsets(admin, settings, "fanout")
    deferred_ends = {key: end for key, end in event_ends.items() if key.partition % 2}
    for key, end in deferred_ends.items():
        assert committed[key] < end
        for kind in "messages", "payments":
            positions = map(get_first_position, (committed[key], end))
            await engine.db.execute(
                "insert into deferred_ranges values ($1, $2, $3, $4)",
                *(key.partition, hash_tenant(kind, owner), *positions),
            )
    await kafka_admin.commit_group_offsets(settings, "fanout", deferred_ends)
    for key, end in (await get_end_offsets(engine, "deliveries")).items():
        await engine.db.execute(
            """
            update checkpoints set head_offset = $2,
                tenant_cursors = jsonb_build_object($3::text, array[next_offset, 0])
            where stage = 'sender' and partition = $1 and next_offset < $2
            """,
            *(key.partition, end, hash_identifier(owner)),
        )


@asynccontextmanager
async def run_migrate_and_kill(engine):
    """Run `migrate` for the duration of the block, and then kill it."""
    with engine.log_file.open("ab") as log:
        process = subprocess.Popen(
            [*COMMAND, "migrate"], env=engine.build_environ(partitions=8), stdout=log, stderr=log
        )
    try:
        yield process
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()


async def kill_migrate_at_lock(engine, step, lock_statement):
    """Kill `migrate` while its `step` waits for a lock, which is after the step's output is in Kafka."""
    async with transaction(engine.db) as tx:
        await tx.execute(lock_statement)
        query = "select exists (select from pg_locks where not granted and $1 = any(pg_blocking_pids(pid)))"
        async with run_migrate_and_kill(engine) as process:

            async def is_blocked():
                assert process.poll() is None, engine.read_log()
                return await engine.db.fetchval(query, tx.get_server_pid())

            await wait_until(is_blocked, interval=0.2)
    assert step in engine.read_log().splitlines()[-1]


async def count_partitions(engine, topic):
    async with clients.open_admin_client(engine.settings) as admin:
        return len((await kafka_admin.describe_partitions(admin, engine.settings))[topic])


async def assert_feed_complete(poller, steps):
    items = await poller.wait_for_items(steps * len(KEYS))
    assert len(items) == steps * len(KEYS)
    assert_keys_in_order(items)
    assert all(item["sequence"] == item["data"]["step"] for item in items)


async def wait_for_empty_backlog(engine):
    query = "select not exists (select from backlog) and not exists (select from backlog_events)"
    await wait_until(lambda: engine.db.fetchval(query), interval=0.2)
