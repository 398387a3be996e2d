"""Drains the old Kafka cluster before a move, by running the pipeline stages inside the `move` command.

No delivery is sent during the drain. Unsent deliveries are stored in the backlog.
"""

from collections.abc import Collection

from tidings.core.offsets import PartitionId
from tidings.growth.backlog_loader import BacklogLoader, apply_journal
from tidings.growth.barriers import read_high_watermarks
from tidings.growth.drain import drain_stage
from tidings.growth.routing import drain_fanout, wait_for_fanout_exit
from tidings.kafka import clients
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.reader import open_reader
from tidings.kafka.topology import FANOUT_TOPIC, STAGE_TOPICS
from tidings.move.cutover import MoveError
from tidings.pipeline.projector.role import Projector
from tidings.pipeline.sequencer.role import Sequencer
from tidings.runtime import Runtime
from tidings.storage import kafka_cluster, outbox
from tidings.storage.config_cache import ConfigCache
from tidings.tasks import run_until_first_completes

INPUT_TOPICS = STAGE_TOPICS["sequencer"]


async def drain_pipeline(runtime: Runtime) -> None:
    """Drain each stage in turn. The roles must be fenced. Raises MoveError if a topic is still written to."""
    await outbox.wait_for_relay(runtime.pool)
    config_cache = ConfigCache(runtime.pool, runtime.settings.brand)
    async with clients.open_producer(runtime.settings) as client:
        producer = BufferedProducer(client, runtime.settings)
        await run_until_first_completes(
            _drain_stages(runtime, producer, config_cache), producer.run(), config_cache.run_refresh_loop()
        )


async def _drain_stages(runtime: Runtime, producer: BufferedProducer, config_cache: ConfigCache) -> None:
    drained_offsets: dict[PartitionId, int] = {}

    async def read_end_offsets(topics: Collection[str]) -> dict[PartitionId, int]:
        end_offsets = await read_high_watermarks(runtime.settings, topics)
        drained_offsets.update(end_offsets)
        return end_offsets

    await wait_for_fanout_exit(runtime, await read_end_offsets([FANOUT_TOPIC]))
    for _ in range(2):  # the second pass reads the records that the first pass forwarded to other partitions
        input_offsets = await read_end_offsets(INPUT_TOPICS)
        async with open_reader(runtime.settings) as reader:
            stable_offsets = await reader.get_end_offsets(input_offsets.keys())
        if open_keys := [key for key, offset in stable_offsets.items() if offset < input_offsets[key]]:
            raise _build_external_write_error(runtime, open_keys, "has an open transaction")
        await drain_stage(runtime, Sequencer(runtime, producer, config_cache), input_offsets)
    event_offsets = await read_end_offsets([FANOUT_TOPIC])
    await drain_fanout(runtime, producer, config_cache, event_offsets, runtime.partitions)
    delivery_offsets = await read_end_offsets(["deliveries"])
    await drain_stage(runtime, BacklogLoader(config_cache, runtime.partitions), delivery_offsets)
    attempt_offsets = await read_end_offsets(["attempts"])
    await apply_journal(runtime, await kafka_cluster.get_sender_saved_at(runtime.pool))
    # Drain one topic at a time, because the projector delays writing new delivery rows while it is also
    # reading attempts.
    for end_offsets in event_offsets, delivery_offsets, attempt_offsets:
        await drain_stage(runtime, Projector(runtime, config_cache), end_offsets)

    final_offsets = await read_high_watermarks(runtime.settings, {key.topic for key in drained_offsets})
    if written_keys := [key for key, offset in final_offsets.items() if offset != drained_offsets.get(key)]:
        raise _build_external_write_error(runtime, written_keys, "is still being written to")


def _build_external_write_error(
    runtime: Runtime, partition_ids: Collection[PartitionId], problem: str
) -> MoveError:
    name = clients.get_topic_name(runtime.settings, min(partition_ids).topic)
    return MoveError(
        f"The topic {name} {problem}. Stop its producers and run this command again,"
        " or resume with `tidings move cancel`."
    )
