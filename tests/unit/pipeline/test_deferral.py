"""The rules for deferring a tenant's burst, run against a model of one partition."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tidings.core.markers import hash_identifier
from tidings.core.offsets import Checkpoint, Cursor
from tidings.kafka.reader import OffsetRange
from tidings.pipeline import deferral
from tidings.pipeline.deferral import UNDEFERRABLE, SplitRecord
from tidings.pipeline.sequencer.tenants import NO_TENANT, get_tenant

TENANTS = "abc"


class StageModel:
    """Reads `records`, each a list of tenants. An item is a (tenant, offset) pair."""

    def __init__(self, records):
        self.records = [
            SplitRecord(
                SimpleNamespace(offset=offset, timestamp=offset), [(t, 1, (t, offset)) for t in tenants]
            )
            for offset, tenants in enumerate(records)
        ]
        self.stored, self.committed_items = Checkpoint(), set()
        self.restart()

    def restart(self):
        self.checkpoint = replace(self.stored, tenant_cursors=dict(self.stored.tenant_cursors))
        deferral.resume_checkpoint(self.checkpoint)
        self.processed, self.unfinished = [], []

    def _process(self, selected):
        for split in selected:
            for cursor_key, items in deferral.group_by_cursor(split).items():
                self.processed += items
                self.unfinished += [(cursor_key, item) for item in items]

    def read_head(self, count, bursting):
        checkpoint = self.checkpoint
        deferral.drop_finished_cursors(checkpoint)
        if records := self.records[checkpoint.next_offset :][:count]:
            tenants = deferral.count_costs(records)
            self._process(deferral.select_head_records(records, tenants, bursting, checkpoint))
            checkpoint.next_offset += len(records)

    def read_deferred(self, count, cursor_index):
        checkpoint, cursors = self.checkpoint, self.checkpoint.tenant_cursors
        if cursors:
            offset = list(cursors.values())[cursor_index % len(cursors)].offset
            start_offsets = {key: cursor.offset for key, cursor in cursors.items() if cursor.offset >= offset}
            records = self.records[offset : checkpoint.next_offset][:count]
            self._process(deferral.select_deferred_records(records, start_offsets))
            end_offset = min(offset + len(records), checkpoint.next_offset)
            deferral.advance_cursors(checkpoint, start_offsets, Cursor(end_offset, end_offset))

    def commit(self, unfinished_indexes):
        """Finishes every processed item but those at `unfinished_indexes`, and stores the checkpoint."""
        unfinished = [pair for index, pair in enumerate(self.unfinished) if index in unfinished_indexes]
        self.committed_items |= {
            item for pair in self.unfinished if pair not in unfinished for item in pair[1:]
        }
        self.unfinished, uncommitted = unfinished, {}
        for cursor_key, (_, offset) in unfinished:
            uncommitted.setdefault(cursor_key, Cursor(offset, offset))
        self.stored = deferral.build_stored_checkpoint(self.checkpoint, uncommitted)

    def read_to_end(self):
        while self.checkpoint.tenant_cursors or self.checkpoint.next_offset < len(self.records):
            self.read_deferred(5, 0)
            self.read_head(5, set())

    def get_items(self):
        return [item for split in self.records for _, _, item in split.parts]


def build_steps(unfinished_indexes):
    count = st.integers(1, 6)
    return st.lists(
        st.tuples(st.just("read_head"), count, st.sets(st.sampled_from(TENANTS)))
        | st.tuples(st.just("read_deferred"), count, st.integers(0, 2))
        | st.tuples(st.just("commit"), unfinished_indexes)
        | st.tuples(st.just("restart")),
        min_size=8,
        max_size=30,
    )


partitions = st.lists(st.lists(st.sampled_from(TENANTS), unique=True), min_size=15, max_size=40)


def run_steps(records, steps):
    """Returns the model after `steps`, a restart and a read to the end."""
    model = StageModel(records)
    for name, *arguments in steps:
        getattr(model, name)(*arguments)
        for tenant in TENANTS:
            offsets = [offset for owner, offset in model.processed if owner == tenant]
            assert offsets == sorted(set(offsets))
        # Retention, lag and `wait` rely on this: everything before the stored offset is finished.
        assert {
            item for item in model.get_items() if item[1] < model.stored.next_offset
        } <= model.committed_items
    model.restart()
    model.read_to_end()
    return model


@settings(derandomize=True, deadline=None, max_examples=200)
@given(partitions, build_steps(st.just(set())))
def test_each_item_is_committed_exactly_once_and_in_its_tenants_order(records, steps):
    model = run_steps(records, steps)
    assert sorted([*model.committed_items, *model.processed]) == sorted(model.get_items())


@settings(derandomize=True, deadline=None, max_examples=200)
@given(partitions, build_steps(st.sets(st.integers(0, 12), max_size=3)))
def test_an_unfinished_item_is_read_again_after_a_restart(records, steps):
    model = run_steps(records, steps)
    assert model.committed_items | set(model.processed) == set(model.get_items())


def test_the_head_passes_a_burst_without_processing_it():
    model = StageModel([["a"]] * 100 + [["b"]])
    model.read_head(101, {"a"})
    model.commit(set())
    assert model.processed == [("b", 100)]
    assert (model.stored.next_offset, model.stored.head_offset) == (0, 101)


def test_a_cursor_with_no_records_in_a_fetch_advances_before_another_partitions_burst():
    records = StageModel([["a"]] * 100).records
    burst, skipped = (deferral.select_deferred_records(records, {hash_identifier(name): 0}) for name in "ab")
    first_batch = next(deferral.split_into_batches(deferral.interleave_round_robin([burst, skipped]), 2))
    assert [(split.record.offset, len(split.parts)) for split in first_batch] == [(0, 1), (99, 0), (1, 1)]


@pytest.mark.parametrize(
    ("offset_range", "expected"),
    [(OffsetRange(0, 900, 50), False), (OffsetRange(0, 500, 50), True), (OffsetRange(0, 1000, 101), True)],
    ids=["unchanged", "truncated", "recreated"],
)
def test_the_head_of_a_checkpoint_with_cursors_must_be_in_range(offset_range, expected):
    checkpoint = Checkpoint(next_offset=0, last_record_timestamp=100, head_offset=900)
    assert offset_range.is_out_of_range(checkpoint) == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"projectId": "7"}, "7"),
        ({"projectId": 7}, "7"),
        (json.dumps({"projectId": "7"}), "7"),
        ({"projectId": "x" * 256}, NO_TENANT),
        ([1], NO_TENANT),
    ],
    ids=["text", "integer", "wrapped", "oversized", "invalid"],
)
def test_a_records_tenant_is_its_valid_project_id(record, expected):
    assert get_tenant(json.dumps(record).encode(), is_audit=False) == expected


def test_an_offset_reset_moves_the_cursors_before_it():
    cursors = {hash_identifier("a"): Cursor(3, 0), hash_identifier("b"): Cursor(40, 0)}
    checkpoint = Checkpoint(next_offset=20, head_offset=50, tenant_cursors=cursors)
    deferral.resume_checkpoint(checkpoint)
    assert checkpoint.next_offset == 50
    assert [cursor.offset for cursor in checkpoint.tenant_cursors.values()] == [20, 40]


def test_only_a_tenant_that_dominates_a_read_is_deferred():
    costs = Counter(
        {"large": 1200, "medium": 600, UNDEFERRABLE: 2000} | dict.fromkeys(map(str, range(20)), 10)
    )
    assert deferral.find_bursting_tenants(costs, 1000, is_lagging=False) == {"large"}
    assert deferral.find_bursting_tenants(costs, 1000, is_lagging=True) == {"large", "medium"}
    assert deferral.find_bursting_tenants(Counter(small=100), 1000, is_lagging=True) == set()
