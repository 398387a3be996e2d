"""Relays outbox rows to Kafka.

The housekeeper runs the relay. A command also runs it if the rows must be sent immediately.
"""

import asyncio
from time import monotonic

from tidings.core.errors import UnavailableError
from tidings.kafka.buffered_producer import INTERNAL_HEADER, BufferedProducer
from tidings.kafka.topology import get_partition, load_topics
from tidings.kinds.registry import KINDS
from tidings.runtime import Runtime
from tidings.storage import kafka_cluster, outbox, partition_growth
from tidings.storage.config_lease import wait_for_config_leases
from tidings.storage.pool import transaction
from tidings.telemetry import heartbeat

BATCH_SIZE = 200
POLL_INTERVAL_SECONDS = 0.15
RELAY_TIMEOUT_SECONDS = 15


async def relay_batch(runtime: Runtime, producer: BufferedProducer) -> int:
    """Produce and delete up to BATCH_SIZE outbox rows, and return the row count."""
    async with transaction(runtime.pool) as tx:
        rows = await outbox.pop_rows(tx, BATCH_SIZE)
        # A partition count increase or a move to another Kafka cluster first fences the workers, and then
        # waits for the relay lock, which `tx` holds. These checks therefore stay valid until `tx` ends.
        if rows:
            await partition_growth.verify_count(tx, runtime.partitions)
            await kafka_cluster.verify_unmoved(tx, runtime.kafka_cluster_id)
        if any(row["topic"] in KINDS for row in rows):
            # An input record may describe a configuration change. Wait until every worker's cached
            # configuration includes the change, so that no worker routes the record with stale configuration.
            await wait_for_config_leases(tx)
        for _, topic, key, value in rows:
            partition = get_partition(key, load_topics()[topic].partitions or runtime.partitions)
            producer.send(topic, partition, value, key.encode() or None, [(INTERNAL_HEADER, b"")])
        await producer.flush()
    return len(rows)


async def flush_outbox(runtime: Runtime, producer: BufferedProducer | None) -> None:
    """Return once Kafka has acknowledged every row that was in the outbox when the call began.

    The rows are relayed with `producer`. If `producer` is None, this function waits for the housekeeper to
    relay them, and raises UnavailableError after RELAY_TIMEOUT_SECONDS.
    """
    deadline = monotonic() + RELAY_TIMEOUT_SECONDS
    _, last_id = await outbox.get_id_range(runtime.pool)
    while last_id and 0 < (await outbox.get_id_range(runtime.pool))[0] <= last_id:
        if producer is None and monotonic() > deadline:
            raise UnavailableError(
                f"The outbox was not relayed to Kafka within {RELAY_TIMEOUT_SECONDS} s."
                " Check that the housekeeper is running, and try again."
            )
        if producer is None or not await relay_batch(runtime, producer):
            await asyncio.sleep(0.02)


async def run_relay_loop(runtime: Runtime, producer: BufferedProducer) -> None:
    while True:
        heartbeat.record_heartbeat("outbox")
        if not await outbox.has_rows(runtime.pool) or not await relay_batch(runtime, producer):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
