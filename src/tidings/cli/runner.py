"""Helpers for all commands: the event loop, the runtime, file input and `--json` output."""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import click
import msgspec

from tidings.cli.settings import load_settings
from tidings.core.documents import split_document
from tidings.core.errors import RequestError, UnavailableError

if TYPE_CHECKING:
    from tidings.runtime import Runtime


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")


def run_async[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to completion. Converts KafkaError and `UNAVAILABLE_ERRORS` to UnavailableError."""
    import uvloop
    from aiokafka.errors import KafkaError

    from tidings.storage.pool import UNAVAILABLE_ERRORS

    # These libraries log tracebacks while they reconnect. The command reports its own error instead.
    for library in "aiokafka", "asyncpg":
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        return uvloop.run(coroutine)
    except (KafkaError, *UNAVAILABLE_ERRORS) as error:
        raise UnavailableError(f"Kafka or PostgreSQL stopped responding: {error!r}") from None


def run_with_runtime[T](operation: Callable[[Runtime], Awaitable[T]], pool_size: int = 4) -> T:
    """Open a Runtime with no statement timeout, and return the result of `operation(runtime)`."""
    from tidings.runtime import open_runtime

    async def run_operation() -> T:
        async with open_runtime(load_settings(), size=pool_size, timeout=None) as runtime:
            return await operation(runtime)

    return run_async(run_operation())


def print_json(value: object) -> None:
    click.echo(msgspec.json.encode(value))


def read_records(path: str) -> list[tuple[int, bytes]]:
    """Return `(starting line number, raw JSON)` for each record in the file. A `path` of `-` reads stdin."""
    try:
        with click.open_file(path, "rb") as file:
            return list(split_document(file.read()))
    except OSError as error:
        raise RequestError("UNREADABLE_FILE", f"Cannot read {path}: {error.strerror}.") from None
