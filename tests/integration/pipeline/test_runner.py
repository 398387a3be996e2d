"""A process that is slow to load its state does not block its consumer group."""

import asyncio

from tests.support.engine import DEFAULTS, Engine
from tests.support.waiting import wait_until
from tidings.pipeline.runner import run_stage
from tidings.pipeline.stage import Stage

PARTITION_COUNT = int(DEFAULTS["partitions"])


class RecordingStage(Stage):
    """Records the partition count of each assignment. The first assignment never finishes loading."""

    name = "sender"
    reports_health = False

    def __init__(self):
        self.is_preparing, self.may_join, self.partition_counts = False, asyncio.Event(), []

    async def prepare_to_join(self):
        self.is_preparing = True
        await self.may_join.wait()

    async def on_partitions_assigned(self, assignment, reader):
        self.partition_counts.append(len(assignment.checkpoints))
        if len(self.partition_counts) == 1:
            await asyncio.Future()

    async def process_records(self, records):
        raise AssertionError("the topic is empty")

    def take_snapshot(self):
        return None

    def split_record(self, record):
        return []


async def test_a_rebalance_cancels_a_slow_assignment(servers, receiver):
    stop, first, second = asyncio.Event(), RecordingStage(), RecordingStage()
    async with Engine(servers, receiver) as engine, asyncio.TaskGroup() as tasks:
        runs = [
            tasks.create_task(run_stage(stage, engine.db, engine.settings, stop)) for stage in (first, second)
        ]
        await wait_until(lambda: second.is_preparing)
        first.may_join.set()
        await wait_until(lambda: first.partition_counts)
        assert (first.partition_counts, second.partition_counts) == ([PARTITION_COUNT], [])

        second.may_join.set()
        await wait_until(lambda: len(first.partition_counts) == 2 and second.partition_counts)
        assert first.partition_counts[1] == second.partition_counts[0] == PARTITION_COUNT // 2
        for run in runs:
            run.cancel()
