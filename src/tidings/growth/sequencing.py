"""Sequences every record that precedes the `input` barrier, using the old partition count.

Between the `fence` and `input` barriers, producers start to use the new count. So a key's consecutive records
can be on two partitions. Every record between the barriers is forwarded (republished to its key's partition)
in timestamp order, even if it is already on that partition. The order of the forwarded copies determines the
event versions, and is the same on every later read.
"""

from collections.abc import Mapping, Sequence

from tidings.core.config import Config
from tidings.core.offsets import PartitionId
from tidings.growth.barriers import read_high_watermarks
from tidings.growth.drain import StageDrain
from tidings.kafka.buffered_producer import BufferedProducer
from tidings.kafka.merged_reader import read_merged
from tidings.kafka.reader import Record
from tidings.kafka.topology import STAGE_TOPICS
from tidings.pipeline.sequencer.parser import ConsumedRecord, find_forwarded_origin
from tidings.pipeline.sequencer.role import Sequencer
from tidings.pipeline.sequencer.unique_keys import Resolution
from tidings.runtime import Runtime
from tidings.storage.config_cache import ConfigCache


class _ForwardingSequencer(Sequencer):
    def __init__(
        self,
        runtime: Runtime,
        producer: BufferedProducer,
        config_cache: ConfigCache,
        fence_offsets: Mapping[PartitionId, int],
    ) -> None:
        super().__init__(runtime, producer, config_cache)
        self._fence_offsets = fence_offsets

    async def _compute_results(
        self, consumed_records: Sequence[ConsumedRecord], config: Config
    ) -> list[Resolution]:
        for consumed in consumed_records:
            record = consumed.record
            # The sequencer forwards a record whose `state_key` is None. A record that precedes the `fence`
            # barrier keeps its `state_key`, because a sequencer may have emitted its event already.
            fence_offset = self._fence_offsets.get(PartitionId(consumed.kind.name, record.partition), 0)
            if not consumed.is_forwarded and record.offset >= fence_offset:
                consumed.state_key = None
        return await super()._compute_results(consumed_records, config)


async def drain_sequencer(
    runtime: Runtime,
    producer: BufferedProducer,
    config_cache: ConfigCache,
    fence_offsets: Mapping[PartitionId, int],
    input_offsets: Mapping[PartitionId, int],
) -> None:
    """Sequence the records before `input_offsets`. `runtime.partitions` must be the old count."""
    stage = _ForwardingSequencer(runtime, producer, config_cache, fence_offsets)
    drain = await StageDrain.acquire_partitions(runtime, stage, input_offsets.keys())
    await drain.drain_to(input_offsets)

    def is_copy_from_before_barrier(record: Record) -> bool:
        if (origin := find_forwarded_origin(record)) is None:
            return False
        topic = drain.get_partition_id(record).topic
        return origin.offset < input_offsets.get(PartitionId(topic, origin.partition), 0)

    # The forwarded copies are after the barrier, among newer records. The checkpoints stay at the barrier,
    # and the next sequencer drops these copies as duplicates.
    end_offsets = await read_high_watermarks(runtime.settings, STAGE_TOPICS[stage.name])
    ranges = {key: range(offset, end_offsets[key]) for key, offset in input_offsets.items()}
    async for records in read_merged(runtime.settings, ranges):
        await drain.process_ahead(filter(is_copy_from_before_barrier, records))
