"""The shared dependencies of a worker or CLI command, such as the settings and the database pool."""

import asyncio
import getpass
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property

from tidings.core.encryption import Keyring
from tidings.core.json_text import sanitize_text
from tidings.kafka.end_offsets import EndOffsetReader
from tidings.kinds.audit.record import Actor
from tidings.settings import Settings
from tidings.storage import schema
from tidings.storage.pool import Pool, open_pool


@dataclass
class Runtime:
    settings: Settings
    pool: Pool
    partitions: int  # the partition count that `migrate` stored; all routing uses this count
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    kafka_cluster_id: str | None = None  # the ID that a worker read at startup; None in a CLI command

    @cached_property
    def keyring(self) -> Keyring:
        return Keyring(self.settings.decode_master_keys())

    @cached_property
    def end_offset_reader(self) -> EndOffsetReader:
        return EndOffsetReader(self.settings, self.partitions)

    @cached_property
    def actor(self) -> Actor:
        """The actor for audit entries: the user who runs the command. `Caller.runtime` overrides it."""
        name = self.settings.operator_name or f"{_get_login_name()}@{socket.gethostname()}"
        return Actor.for_operator(sanitize_text(name))


def _get_login_name() -> str:
    try:
        return getpass.getuser()
    except OSError:  # a container can run under a uid that has no passwd entry
        return str(os.getuid())


@asynccontextmanager
async def open_runtime(
    settings: Settings, *, size: int = 4, timeout: float | None = 30
) -> AsyncIterator[Runtime]:
    """Open a pool of `size` connections, and check that the database matches `settings`.

    `timeout` is the statement timeout, in seconds.
    """
    async with open_pool(settings, size=size, timeout=timeout) as pool:
        yield Runtime(settings, pool, await schema.check_database(pool, settings))
