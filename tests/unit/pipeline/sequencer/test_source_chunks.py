"""The bounds on mapping a source's records, and the owner and subject of a record over a limit."""

import json
import threading

import pytest
from msgspec import Raw

from tests.support.serializers import build_consumer_record
from tidings.core.errors import InvalidRecordError
from tidings.core.source_records import SourceConverter
from tidings.core.sources import Source, TopicRecord
from tidings.kinds.registry import KINDS
from tidings.pipeline.sequencer.sources.chunks import MAX_CHUNK_BYTES, MAX_INLINE_BYTES, build_chunk
from tidings.pipeline.sequencer.sources.output import OutputRecord


async def test_a_chunk_ends_when_its_outputs_reach_the_limit():
    def build_output(record):
        return record.value and OutputRecord(0, None, bytes(MAX_CHUNK_BYTES // 2), [], "mapped")

    records = [build_consumer_record(value) for value in (b"1", None, b"2", b"3")]
    outputs, record_count = await build_chunk(records, build_output)
    assert (len(outputs), record_count) == (2, 3)


async def test_only_a_large_record_is_mapped_in_a_thread():
    threads = []
    records = [build_consumer_record(bytes(size)) for size in (1, MAX_INLINE_BYTES + 1, 1)]
    assert await build_chunk(records, lambda record: threads.append(threading.current_thread())) == ([], 3)
    assert [thread is threading.current_thread() for thread in threads] == [True, False, True]


@pytest.mark.parametrize(
    ("template", "expected_subject"),
    [
        ({"projectId": "{{value.projectId}}", "key": "k-{{value.key}}", "data": "{{value}}"}, "k-1"),
        ({"projectId": "{{value.projectId}}", "key": "{{value.text}}"}, None),
        ("{{ value }}", "1"),
    ],
)
def test_a_record_over_the_output_limit_has_an_owner_and_subject(template, expected_subject):
    source = Source(name="orders", topic="orders", kind="messages", record=json.dumps(template))
    converter = SourceConverter(source, KINDS["messages"])
    value = json.dumps({"text": "x" * 600_000, "projectId": "prj_1", "key": 1}).encode()
    record = TopicRecord(Raw(b"null"), Raw(value), {}, "orders", 0, 0, 0)
    with pytest.raises(InvalidRecordError):
        converter.convert_record(record)
    assert converter.find_owner_and_subject(record) == ("project:prj_1", expected_subject)
