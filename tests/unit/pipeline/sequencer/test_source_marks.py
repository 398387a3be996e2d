"""How the sequencer treats the header of a record that a source has mapped."""

import random
from zlib import crc32

import pytest

from tests.support.serializers import build_consumer_record
from tidings.core.source_header import (
    SOURCE_HEADER,
    Rejection,
    SourceHeader,
    SourcePosition,
    encode_source_header,
)
from tidings.kinds.registry import KINDS
from tidings.pipeline.sequencer.forwarding import MAX_SOURCE_EPOCHS, ForwardTracker, get_marks_key
from tidings.pipeline.sequencer.parser import parse_consumed_record

VALUE = b'{"projectId": "prj_1", "type": "order.placed", "data": {}}'


def encode_header(offset=0, partition=0, epoch=0, source="orders", rejection=None):
    return encode_source_header(
        SourceHeader(source, "topic", partition, offset, epoch, crc32(VALUE), rejection)
    )


def parse_record(header, value=VALUE):
    record = build_consumer_record(value, headers=[(SOURCE_HEADER, header)])
    return parse_consumed_record(KINDS["messages"], record, value, 4)


def is_repeat(states, **position):
    """Runs one batch of one record against `states`."""
    consumed, tracker = parse_record(encode_header(**position)), ForwardTracker(states)
    result = tracker.detect_repeat(get_marks_key(consumed, "prj_1"), consumed, {})
    states |= tracker.encode_marks()
    return result


@pytest.mark.parametrize("seed", range(20))
def test_interleaved_writers_that_restart_from_a_checkpoint_yield_each_offset_once_and_in_order(seed):
    generator, states, accepted, writer_offsets = random.Random(seed), {}, [], [0]
    for _ in range(200):
        if generator.random() < 0.05:  # the stale writers continue
            writer_offsets.append(generator.randint(0, max(writer_offsets)))
        index = generator.randrange(len(writer_offsets))
        if not is_repeat(states, offset=writer_offsets[index]):
            accepted.append(writer_offsets[index])
        writer_offsets[index] += 1
    assert accepted == list(range(max(writer_offsets)))


def test_marks_are_separate_for_each_source_partition_and_recent_epoch():
    states = {}
    assert not is_repeat(states, offset=9)
    assert not is_repeat(states, source="other")
    assert not is_repeat(states, partition=1)
    for epoch in range(1, MAX_SOURCE_EPOCHS):
        assert not is_repeat(states, epoch=epoch)
    assert is_repeat(states)
    assert not is_repeat(states, epoch=MAX_SOURCE_EPOCHS)
    assert not is_repeat(states)


@pytest.mark.parametrize(
    "header", [encode_header(), b"\xff", b"[]", b"[" * 100_000, encode_header(offset=2**64)]
)
def test_a_copied_or_invalid_header_is_ignored(header):
    consumed = parse_record(header, VALUE + b" ")
    assert (consumed.source_header, get_marks_key(consumed, "prj_1")) == (None, None)
    assert consumed.parsed.owner == "project:prj_1"


def test_a_rejection_is_sanitized_and_overrides_a_valid_value():
    consumed = parse_record(
        encode_header(7, source="a\0", rejection=Rejection("C\0", "m\0", "project:\0", "k\0"))
    )
    reject = consumed.build_reject(consumed.parsed)
    assert (reject.code, reject.message, reject.source, reject.offset) == ("C?", "m?", "a?", 7)
    assert consumed.extract_ids() == ("project:?", "k?", None)
    assert SourcePosition.parse(consumed.source_header.get_position().format()) == ("a?", "topic", 0, 7)
