"""`tidings rejects --export`: writes rejected records as JSON Lines, to be corrected and published again.

The records are selected in the history database, so an erased record is never exported. Their original bytes
are read from the `rejects` topic.
"""

from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from os import SEEK_END
from tempfile import SpooledTemporaryFile
from typing import IO

import asyncpg
import msgspec

from tidings.control.history.rejects import RejectFilter, fetch_rejects, get_row_origin
from tidings.core.events import Reject
from tidings.core.ids import get_id_timestamp, get_min_id
from tidings.core.markers import AUDIT_KIND
from tidings.core.offsets import PartitionId
from tidings.core.reject_export import format_export_line
from tidings.kafka.clients import get_topic_name
from tidings.kafka.reader import Reader, open_reader
from tidings.runtime import Runtime
from tidings.storage import kafka_cluster

PAGE_SIZE = 20_000  # the number of records to search for in each pass over the `rejects` topic
MAX_BUFFERED_BYTES = 8 * 1024 * 1024  # above this size, the buffer spills to a temporary file
# The allowed clock skew between brokers. Skew can give a record in the `rejects` topic an earlier timestamp
# than its input record.
MAX_TIMESTAMP_SKEW_MS = 120_000

type _RecordKey = tuple[str, int, int]  # the input topic, partition and offset

_decode_reject = msgspec.json.Decoder(Reject).decode


@dataclass
class ExportSummary:
    counts: Counter[str] = field(default_factory=Counter)  # the number of exported records, by kind
    missing_count: int = 0  # the number of selected records that the `rejects` topic no longer has


async def export_rejects(runtime: Runtime, reject_filter: RejectFilter, output: IO[bytes]) -> ExportSummary:
    """Write the rejected records that match `reject_filter` to `output`, in order of publication."""
    summary = ExportSummary()
    moved_at = (await kafka_cluster.get_state(runtime.pool)).moved_at
    async with open_reader(runtime.settings) as reader:
        async for page in _iterate_pages(runtime, reject_filter):
            rows = {}
            for row in page:
                origin = get_row_origin(row)
                rows[get_topic_name(runtime.settings, row["kind"]), origin.partition, origin.offset] = row
            # Buffer the lines, and then sort them by publication time. The `rejects` topic can be in another
            # order, because a record that is forwarded to another partition is rejected later.
            with SpooledTemporaryFile(MAX_BUFFERED_BYTES) as buffer:
                buffer_offsets = await _buffer_lines(reader, rows, runtime.partitions, moved_at, buffer)
                for key in sorted(buffer_offsets, key=lambda key: (get_id_timestamp(rows[key]["id"]), key)):
                    buffer.seek(buffer_offsets[key])
                    output.write(buffer.readline())
                    summary.counts[rows[key]["kind"]] += 1
            summary.missing_count += len(page) - len(buffer_offsets)
    return summary


async def _iterate_pages(
    runtime: Runtime, reject_filter: RejectFilter
) -> AsyncIterator[list[asyncpg.Record]]:
    """Yield pages of the matching rows, oldest first.

    Rows with the same timestamp are always in the same page, because their ids are not in publication order
    and the caller sorts only within a page.
    """
    cursor = get_min_id(0)
    while page := await fetch_rejects(runtime.pool, reject_filter, PAGE_SIZE, after=cursor):
        cursor = get_min_id(get_id_timestamp(page[-1]["id"]) + 1)
        while rest := await fetch_rejects(
            runtime.pool, reject_filter, PAGE_SIZE, after=page[-1]["id"], before=cursor
        ):
            page += rest
        yield page


async def _buffer_lines(
    reader: Reader,
    rows: Mapping[_RecordKey, asyncpg.Record],
    partition_count: int,
    moved_at: int,
    buffer: IO[bytes],
) -> dict[_RecordKey, int]:
    """Write one line to `buffer` for each of `rows`, and return the lines' offsets in `buffer`.

    A row is omitted if the `rejects` topic no longer has its record.
    """
    # Read every partition, because the partition count may have changed since a reject was written.
    start_time = min(get_id_timestamp(row["id"]) for row in rows.values()) - MAX_TIMESTAMP_SKEW_MS
    start_times = {PartitionId("rejects", partition): start_time for partition in range(partition_count)}
    buffer_offsets: dict[_RecordKey, int] = {}
    async with aclosing(reader.read_since(start_times)) as batches:
        async for records in batches:
            for record in records:
                try:
                    reject = _decode_reject(record.value or b"")
                except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                    continue  # Tidings did not write this record
                position = reject.input or reject
                key = position.topic, position.partition, position.offset
                if key in buffer_offsets or key not in rows:
                    continue
                row = rows[key]
                if (record.timestamp > moved_at) != (get_id_timestamp(row["id"]) > moved_at):
                    continue  # `record` and `row` are from different Kafka clusters
                # Ignore a reject that is older than `row`. It refers to another record that had the same
                # offset before the input topic was recreated.
                if record.timestamp >= get_id_timestamp(row["id"]) - MAX_TIMESTAMP_SKEW_MS:
                    id_member = "uid" if row["kind"] == AUDIT_KIND else "id"
                    buffer_offsets[key] = buffer.seek(0, SEEK_END)
                    buffer.write(format_export_line(reject.value_base64, id_member, row["record_id"]))
            if len(buffer_offsets) == len(rows):
                break
    return buffer_offsets
