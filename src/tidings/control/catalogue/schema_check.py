"""Checks a JSON Schema and its example in a child process with limited CPU time and memory.

Even a small schema can cause exponential run time or infinite recursion, which would stall or crash the API.
"""

import asyncio
import sys
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress

import msgspec
from msgspec import Raw

from tidings.core.errors import RequestError, UnavailableError
from tidings.core.json_text import sanitize_text

TIMEOUT_SECONDS = 30  # includes waiting for `_process_slots`; the child's CPU limit normally applies first
MAX_MESSAGE_LENGTH = 500

_COMMAND = sys.executable, "-P", "-m", "tidings.control.catalogue.schema_worker"
_process_slots = asyncio.Semaphore(2)


async def check_schema(schema: Raw, example: Raw) -> None:
    """Validate `schema`, and validate a non-null `example` against it.

    Raises RequestError if either is invalid, or if validation exceeds the CPU time or memory limit.
    """
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), _process_slots:
            output = await _run_worker(msgspec.json.encode([schema, example]))
    except TimeoutError:
        raise UnavailableError("Too many schemas are being checked. Try again shortly.") from None
    if not output:
        raise RequestError(
            "INVALID_SCHEMA",
            "Checking `schema` and `example` exceeded the time or memory limit. Simplify the schema's "
            "references and patterns, or the example's numbers.",
        )
    if problem := msgspec.json.decode(output, type=tuple[str, str] | None):
        code, message = problem
        raise RequestError(code, f"{sanitize_text(message, MAX_MESSAGE_LENGTH).rstrip('.')}.")


async def _run_worker(input_bytes: bytes) -> bytes:
    """Return the worker's output, which is empty if the worker did not finish."""
    process = await asyncio.create_subprocess_exec(*_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
    try:
        output, _ = await process.communicate(input_bytes)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return output
