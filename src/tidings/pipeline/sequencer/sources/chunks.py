"""Maps a source's records in small chunks and time slices, because it shares the sequencer's event loop."""

import asyncio
from collections.abc import Callable
from time import monotonic, thread_time

from tidings.kafka.reader import Record
from tidings.pipeline.sequencer.sources.output import OutputRecord

MAX_CHUNK_BYTES = 2 * 1024 * 1024  # limits the output, which can be far larger than the input
MAX_INLINE_BYTES = 64 * 1024  # a larger record can take seconds to decode, so it is mapped in a thread
TIME_SLICE_SECONDS = 0.005


async def build_chunk(
    records: list[Record], build_output: Callable[[Record], OutputRecord | None]
) -> tuple[list[OutputRecord], int]:
    """Return the outputs of a prefix of `records`, and the length of that prefix.

    The prefix ends once its outputs reach MAX_CHUNK_BYTES. The function calls `_sleep_for_overrun` every
    TIME_SLICE_SECONDS, so that other tasks can run.
    """
    outputs, size_bytes, yield_at, slice_started_at = [], 0, 0.0, thread_time()
    for record_count, record in enumerate(records, 1):
        if monotonic() >= yield_at:
            await _sleep_for_overrun(slice_started_at)
            yield_at, slice_started_at = monotonic() + TIME_SLICE_SECONDS, thread_time()
        if len(record.value or b"") + len(record.key or b"") > MAX_INLINE_BYTES:
            await _sleep_for_overrun(slice_started_at)
            output = await asyncio.to_thread(build_output, record)
            slice_started_at = thread_time()
        else:
            output = build_output(record)
        if output:
            outputs.append(output)
            if (size_bytes := size_bytes + len(output.value)) >= MAX_CHUNK_BYTES:
                await _sleep_for_overrun(slice_started_at)
                return outputs, record_count
    await _sleep_for_overrun(slice_started_at)
    return outputs, len(records)


async def _sleep_for_overrun(slice_started_at: float) -> None:
    """Sleep for the CPU time used since `slice_started_at` (a `thread_time`), minus TIME_SLICE_SECONDS.

    If that overrun is at most TIME_SLICE_SECONDS, only yields to the event loop.
    """
    overrun_seconds = thread_time() - slice_started_at - TIME_SLICE_SECONDS
    await asyncio.sleep(overrun_seconds if overrun_seconds > TIME_SLICE_SECONDS else 0)
