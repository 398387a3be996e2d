"""Framings that librdkafka does not write, and records that straddle chunk boundaries."""

import random
from compression import zstd

import cramjam
import pytest
from aiokafka.codec import snappy_encode
from aiokafka.record.default_records import DefaultRecordBase, DefaultRecordBatchBuilder
from hypothesis import given, settings
from hypothesis import strategies as st

from tidings.kafka.decompression import CHUNK_BYTES, decompress_chunks
from tidings.kafka.record_stream import RecordStream

DATA = random.Random(0).randbytes(200_000) + random.Random(1).randbytes(30_000) * 200


def compress_lz4(**options):
    compressor = cramjam.lz4.Compressor(**options)
    compressor.compress(DATA)
    return compressor.finish()


@pytest.mark.parametrize(
    ("codec", "compress"),
    [
        (DefaultRecordBase.CODEC_SNAPPY, lambda: snappy_encode(DATA, xerial_compatible=True)),
        (DefaultRecordBase.CODEC_LZ4, lambda: compress_lz4(block_linked=True, content_checksum=True)),
        (DefaultRecordBase.CODEC_LZ4, lambda: compress_lz4(block_linked=False, content_checksum=False)),
        (DefaultRecordBase.CODEC_ZSTD, lambda: b"".join(map(zstd.compress, (DATA[:9], b"", DATA[9:])))),
    ],
    ids=["xerial snappy", "linked lz4", "independent lz4", "several zstd frames"],
)
def test_chunks_are_bounded_and_complete(codec, compress):
    chunks = list(decompress_chunks(codec, memoryview(bytes(compress()))))
    assert b"".join(chunks) == DATA
    assert all(0 < len(chunk) <= CHUNK_BYTES for chunk in chunks)


nullable_bytes = st.none() | st.binary(max_size=200)
headers = st.lists(st.tuples(st.text(max_size=5), nullable_bytes), max_size=3)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(nullable_bytes, nullable_bytes, headers), max_size=5), st.integers(1, 50))
def test_the_streaming_parser_reads_what_aiokafka_writes(records, chunk_size):
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1_000_000)
    for index, record in enumerate(records):
        builder.append(index, 1000 - index, *record)
    payload = bytes(builder.build())[DefaultRecordBase.HEADER_STRUCT.size :]
    stream = RecordStream(payload[start : start + chunk_size] for start in range(0, len(payload), chunk_size))

    def read_records():
        for _ in records:
            yield (yield from stream.read_record())

    assert [
        (record.offset_delta, record.timestamp_delta, record.key, record.value, list(record.headers))
        for record in filter(None, read_records())
    ] == [(index, -index, *record) for index, record in enumerate(records)]
