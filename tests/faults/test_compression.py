"""A read is bounded by decompressed bytes, whatever the codec and however the records are batched."""

import asyncio
import json
import struct
import tracemalloc
from compression import zstd
from pathlib import Path

import psutil
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewTopic
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.util import calc_crc32c, encode_varint

from tests.faults.test_bytes import produce_with_librdkafka
from tests.support.engine import get_worker_role
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.core.errors import InvalidRecordError
from tidings.kafka import clients
from tidings.kafka.oversized import MAX_HEADER_COUNT, VALUE_PREFIX_BYTES, check_record_size
from tidings.local.servers.kafka import Kafka

MIB = 1024 * 1024
CODECS = ["gzip", "snappy", "lz4", "zstd"]


@pytest.fixture
async def topic(engine):
    """The unprefixed name of a topic with two partitions that no role reads."""
    name = make_unique_id("scratch")
    async with clients.open_admin_client(engine.settings) as admin:
        config = {"max.message.bytes": str(4 * MIB)}
        await admin.create_topics([NewTopic(engine.get_topic_name(name), 2, 1, topic_configs=config)])
        yield name
        await admin.delete_topics([engine.get_topic_name(name)])


async def produce_batch(engine, topic, codec, values, partition=0, **options):
    settings = {"compression.type": codec, "batch.size": 100_000_000, "linger.ms": 1000}
    settings["batch.num.messages"] = len(values)
    await produce_with_librdkafka(engine, topic, *values, settings=settings, partition=partition, **options)


async def read_batches(engine, topic, record_count, offset=0):
    """Yield the records of each `getmany` call on partition 0, from `offset` to `record_count`."""
    partition = TopicPartition(engine.get_topic_name(topic), 0)
    async with asyncio.timeout(60), clients.open_consumer(engine.settings) as consumer:
        consumer.assign([partition])
        consumer.seek(partition, offset)
        while await consumer.position(partition) < record_count:
            yield (await consumer.getmany(timeout_ms=100)).get(partition, [])


@pytest.mark.parametrize("codec", CODECS)
async def test_a_large_batch_is_returned_in_bounded_reads_from_any_offset(engine, topic, codec):
    values = [b"%06d" % index + b"a" * 200_000 for index in range(150)]
    await produce_batch(engine, topic, codec, values, key=b"key", headers=[("a", b"1"), ("b", None)])
    reads = [records async for records in read_batches(engine, topic, len(values), offset=7)]
    assert max(sum(len(record.value) for record in records) for records in reads) < 12 * MIB
    assert [
        (record.offset, record.key, record.value, record.headers) for records in reads for record in records
    ] == [(index, b"key", values[index], (("a", b"1"), ("b", None))) for index in range(7, len(values))]


@pytest.mark.parametrize(("record_count", "header_count"), [(80_000, 0), (60, 5000)])
async def test_tiny_records_and_headers_count_towards_the_read_limit(
    engine, topic, record_count, header_count
):
    await produce_batch(engine, topic, "zstd", [b"1"] * record_count, headers=[("", None)] * header_count)
    counts = [len(records) async for records in read_batches(engine, topic, record_count)]
    assert sum(counts) == record_count
    assert max(counts) < record_count / 2


@pytest.mark.parametrize("padding_bytes", [0, 3 * MIB], ids=["small batch", "large batch"])
async def test_a_record_with_too_many_headers_is_rejected(engine, topic, padding_bytes):
    for header_count in MAX_HEADER_COUNT, MAX_HEADER_COUNT + 1:
        await produce_batch(engine, topic, "zstd", [b"x" * padding_bytes], headers=[("", b"")] * header_count)
    at_limit, over_limit = [record async for records in read_batches(engine, topic, 2) for record in records]
    check_record_size(at_limit)
    assert len(at_limit.headers) == MAX_HEADER_COUNT
    with pytest.raises(InvalidRecordError, match="10001 headers; the limit is 10000"):
        check_record_size(over_limit)


@pytest.mark.parametrize("codec", ["gzip", "lz4", "zstd"])
async def test_an_oversized_value_is_never_held_in_memory(engine, topic, codec):
    await produce_batch(engine, topic, codec, [b"before", b"0" * 40 * MIB, b"after"], headers=[("id", b"x")])
    tracemalloc.start()
    try:
        records = [record async for records in read_batches(engine, topic, 3) for record in records]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 * MIB
    assert [record.value for record in records] == [b"before", b"0" * VALUE_PREFIX_BYTES, b"after"]
    assert records[1].headers == (("id", b"x"),)
    with pytest.raises(InvalidRecordError, match=f"{40 * MIB} bytes"):
        check_record_size(records[1])


def encode_zstd_batch(values):
    """Encode a record batch. Each value is a list of chunks, so that it need not fit in memory."""

    def encode(number):
        encoded = bytearray()
        encode_varint(number, encoded.append)
        return bytes(encoded)

    compressor, parts = zstd.ZstdCompressor(), []
    for index, chunks in enumerate(values):
        size = sum(map(len, chunks))
        fields = b"\0\0" + encode(index) + encode(-1) + encode(size)
        parts += map(compressor.compress, [encode(len(fields) + size + 1), fields, *chunks, b"\0"])
    header = struct.pack(">hiqqqhii", 4, len(values) - 1, 0, 0, -1, -1, -1, len(values))
    body = b"".join([header, *parts, compressor.flush()])
    return struct.pack(">qiibI", 0, len(body) + 9, -1, 2, calc_crc32c(body)) + body


async def produce_encoded_batch(engine, topic, batch):
    request = ProduceRequest(None, -1, 60_000, [(engine.get_topic_name(topic), [(0, batch)])])
    async with clients.open_admin_client(engine.settings) as admin:

        async def is_accepted():
            [(_, [(_, error_code, *_)])] = (await admin._send_request(request)).topics
            return error_code == 0

        await wait_until(is_accepted)


async def test_a_partition_with_a_large_batch_does_not_block_other_partitions(engine, topic):
    await produce_encoded_batch(engine, topic, encode_zstd_batch([[b"a" * 200_000]] * 2000))
    busy, idle = (TopicPartition(engine.get_topic_name(topic), index) for index in range(2))
    async with asyncio.timeout(60), clients.open_consumer(engine.settings) as consumer:
        consumer.assign([busy, idle])
        for partition in busy, idle:
            consumer.seek(partition, 0)
        while await consumer.position(busy) < 200:
            await consumer.getmany(timeout_ms=100)
        await engine.produce(topic, b"other", partition=1)
        await wait_until(lambda: consumer.highwater(idle), timeout=20)
        assert idle in await consumer.getmany() | await consumer.getmany()
        assert await consumer.position(busy) < 2000


async def test_large_batches_on_several_partitions_are_all_read(engine, topic):
    for index in range(2):
        await produce_batch(engine, topic, "zstd", [b"a" * 200_000] * 60, partition=index)
    offsets = {TopicPartition(engine.get_topic_name(topic), index): [] for index in range(2)}
    async with asyncio.timeout(60), clients.open_consumer(engine.settings) as consumer:
        consumer.assign(list(offsets))
        for partition in offsets:
            consumer.seek(partition, 0)
        while sum(map(len, offsets.values())) < 120:
            for partition, records in (await consumer.getmany(timeout_ms=100)).items():
                offsets[partition] += [record.offset for record in records]
    assert list(offsets.values()) == [list(range(60))] * 2


def get_peak_rss_bytes(process: psutil.Process):
    [line] = [
        line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "VmHWM" in line
    ]
    return int(line.split()[1]) * 1024


@pytest.fixture
def dedicated_kafka(tmp_path):
    """A separate broker for the largest batches, since a broker also decompresses them."""
    with Kafka(tmp_path) as kafka:
        yield kafka


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="reads VmHWM from /proc")
async def test_every_role_stays_under_the_memory_limit_of_the_chart(
    dedicated_kafka, servers, new_engine, receiver
):
    engine = await new_engine((dedicated_kafka.bootstrap, servers[1]))
    run = await engine.start()
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    await tenant.create_message_endpoint(mock_endpoint, types=["before", "after"])
    workers, log_offset = run.get_workers(), len(engine.read_log())
    before, after = (json.dumps(tenant.build_message(name)).encode() for name in ("before", "after"))
    oversized = [b'{"projectId":"%b","data":"' % tenant.project.encode(), *[b"0" * MIB] * 900, b'"}']
    for name in "events", "deliveries", "attempts", "messages":
        await produce_encoded_batch(engine, name, encode_zstd_batch([[before], oversized, [after]]))
    assert {request.json["type"] for request in await mock_endpoint.wait_for_requests(2)} == {
        "before",
        "after",
    }
    repetitive = json.dumps(tenant.build_message("repetitive", data="a" * 207_000)).encode()
    await produce_with_librdkafka(
        engine, "messages", *[repetitive] * 2000, settings={"compression.type": "zstd"}, partition=1
    )
    query = "select count(*) = 2000 from events where type = 'repetitive'"
    await wait_until(lambda: engine.db.fetchval(query), timeout=240, interval=1)
    assert await engine.db.fetchval("select reason from record_outcomes") == "RECORD_TOO_LARGE"
    peaks_mib = {get_worker_role(worker): get_peak_rss_bytes(worker) // MIB for worker in workers}
    assert max(peaks_mib.values()) < 768 / 2, peaks_mib
    assert "assigned" not in engine.read_log()[log_offset:]  # no role lost its group membership
