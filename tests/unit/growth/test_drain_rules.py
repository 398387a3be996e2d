"""The pure rules with which a growth resumes a checkpoint and merges partitions."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from tidings.core.markers import hash_identifier
from tidings.core.offsets import Checkpoint, Cursor
from tidings.growth.drain import advance_checkpoint, select_unprocessed_parts
from tidings.kafka.merged_reader import pop_merged_records
from tidings.pipeline import deferral
from tidings.pipeline.deferral import SplitRecord

TENANTS = "abc"


@pytest.mark.parametrize("seed", range(20))
def test_each_unprocessed_part_is_selected_once_across_restarts(seed):
    generator, head_offset, end_offset = random.Random(seed), 20, 30
    start_offsets = {tenant: generator.randrange(head_offset) for tenant in "ab"}
    cursors = {hash_identifier(tenant): Cursor(offset, 0) for tenant, offset in start_offsets.items()}
    stored = deferral.build_stored_checkpoint(Checkpoint(head_offset, tenant_cursors=cursors), {})
    selected = []
    while (start := stored.next_offset) < end_offset:
        deferral.resume_checkpoint(checkpoint := stored)
        stop = generator.randint(start + 1, end_offset)
        for offset in range(start, stop):
            split = SplitRecord(SimpleNamespace(offset=offset), [(tenant, 1, offset) for tenant in TENANTS])
            selected += [
                (item, tenant) for tenant, _, item in select_unprocessed_parts(split, checkpoint).parts
            ]
        advance_checkpoint(checkpoint, Cursor(stop, 0))
        stored = deferral.build_stored_checkpoint(checkpoint, {})
    assert selected == [
        (offset, tenant)
        for offset in range(end_offset)
        for tenant in TENANTS
        if offset >= start_offsets.get(tenant, head_offset)
    ]
    assert (stored.head_offset, stored.tenant_cursors) == (None, {})


@pytest.mark.parametrize("seed", range(20))
def test_records_are_merged_by_timestamp_in_any_fetch_order(seed):
    generator = random.Random(seed)
    logs = {
        partition: deque(
            SimpleNamespace(timestamp=timestamp, partition=partition)
            for timestamp in sorted(generator.choices(range(40), k=generator.randint(1, 30)))
        )
        for partition in range(4)
    }
    expected = sorted((record.timestamp, record.partition) for log in logs.values() for record in log)
    buffers, merged = {partition: deque() for partition in logs}, []
    while logs:
        partition = generator.choice(list(logs))
        log = logs[partition]
        buffers[partition].extend([log.popleft() for _ in range(generator.randint(1, len(log)))])
        if not log:
            del logs[partition]
        merged += pop_merged_records(buffers, logs.keys())
    assert [(record.timestamp, record.partition) for record in merged] == expected
