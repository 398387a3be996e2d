"""Caches the configuration in workers, so that a delivery needs no query.

Each poll gives the worker a lease, which begins when the poll starts. The cache is valid until the lease
expires. A configuration change commits, and then waits for the duration of the longest lease. So after
`config_transaction` has exited, no worker starts an operation with the old configuration.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from math import inf
from time import monotonic

import asyncpg
import structlog
from asyncpg.pool import PoolConnectionProxy

from tidings.core.config import Config
from tidings.core.errors import FencedError, UnavailableError
from tidings.storage import kafka_cluster, partition_growth
from tidings.storage.config_lease import LeaseDuration, wait_for_config_leases
from tidings.storage.config_loader import TABLE_NAMES, ConfigLoader, StandbyError, read_config
from tidings.storage.pool import UNAVAILABLE_ERRORS, Connection, Db, Pool, query_has_rows, transaction
from tidings.tasks import run_until_first_completes, wait_for_event

POLL_INTERVAL_SECONDS = 0.1
IDLE_POLL_INTERVAL_SECONDS = 1.0  # applies while no caller reads the configuration
POLL_TIMEOUT_SECONDS = 5
# If a poll takes longer than this, the worker keeps polling while idle, so that no event waits for a poll.
MAX_ON_DEMAND_POLL_SECONDS = 0.005

log = structlog.get_logger()


@asynccontextmanager
async def config_transaction(pool: Pool) -> AsyncIterator[Connection]:
    """Open a transaction for a configuration change. A lock on `installation` serializes the changes.

    After the commit, waits until every lease that began before the commit has expired.
    """
    async with transaction(pool) as tx:
        # The timeout releases the row lock if this process is suspended or disconnected.
        await tx.execute(
            "set local idle_in_transaction_session_timeout = '20s'; select from installation for update"
        )
        yield tx
    await wait_for_config_leases(pool)


async def load_config(db: Db, brand: str, tables: Collection[str] = TABLE_NAMES) -> Config:
    """Read the current configuration in a new transaction, bypassing the cache."""
    if isinstance(db, asyncpg.Connection | PoolConnectionProxy):
        async with db.transaction():
            return await read_config(db, brand, tables)
    async with transaction(db) as tx:
        return await read_config(tx, brand, tables)


@dataclass
class ConfigCache:
    """A cache of the configuration `tables`. `run_refresh_loop` keeps the cache up to date."""

    pool: Pool
    brand: str
    tables: Collection[str] = TABLE_NAMES
    # Called after a change, with the internal ids of the endpoints that it may affect, or None for all.
    on_change: Callable[[Collection[str] | None], None] = lambda internal_ids: None
    # Runs concurrently with each poll. If `check` raises, the lease is not renewed.
    check: Callable[[Db], Awaitable[None]] | None = None

    def __post_init__(self) -> None:
        self._loader = ConfigLoader(self.brand, self.tables)
        self._highest_revision = -1
        self._cluster_id: str | None = None  # the stored Kafka cluster id at a worker's first poll
        self._lease_duration = LeaseDuration()
        self._polled_at = self._expires_at = -inf  # the start and end of the lease, in monotonic seconds
        self._requested_at = 0.0  # the monotonic time of the last call to `get_config_if_valid`
        self._poll_requested = asyncio.Event()
        self._lease_renewed = asyncio.Event()

    @property
    def config(self) -> Config:
        """The cached configuration, even if the lease has expired."""
        return self._loader.config

    def get_config_if_valid(self) -> Config | None:
        """Return the configuration, or None if the lease has expired."""
        self._requested_at = monotonic()
        return self._loader.config if self._requested_at < self._expires_at else None

    async def wait_for_config(self, timeout: float | None = None, *, polled_after: float = -inf) -> Config:
        """Return the configuration once the lease is valid and the last poll began after `polled_after`.

        `polled_after` is in monotonic seconds. Raises UnavailableError after `timeout` seconds.
        """
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        while (config := self.get_config_if_valid()) is None or self._polled_at < polled_after:
            self._lease_renewed.clear()
            self._poll_requested.set()
            try:
                async with asyncio.timeout_at(deadline):
                    await self._lease_renewed.wait()
            except TimeoutError:
                raise UnavailableError("PostgreSQL does not answer.") from None
        return config

    async def run_refresh_loop(self) -> None:
        await run_until_first_completes(
            self._poll_forever(), self._lease_duration.maintain_registration(self.pool)
        )

    async def _poll_forever(self) -> None:
        while True:
            try:
                async with self.pool.acquire() as connection:
                    # A new connection may reach a restored database, so force a full reload.
                    self._loader.revision = -1
                    self._lease_duration.discard_registration()
                    while True:
                        await self._poll_once(connection)
                        await self._wait_for_next_poll()
            except UNAVAILABLE_ERRORS as error:
                log.warning("configuration unavailable from PostgreSQL", error=repr(error))
                await asyncio.sleep(IDLE_POLL_INTERVAL_SECONDS)

    async def _poll_once(self, connection: Connection) -> None:
        started_at = monotonic()
        lease_seconds = self._lease_duration.get_seconds(started_at)
        self._poll_requested.clear()
        if not await self._is_unchanged(connection):
            try:
                self.on_change(await self._loader.refresh(connection))
            except StandbyError:
                await self.pool.expire_connections()  # a new connection may reach the primary
                raise
            if self._loader.revision < self._highest_revision:
                # This configuration is outdated. A worker recovers lost changes only at startup.
                raise FencedError("The database has lost changes, as after a restore or a failover.")
            self._highest_revision = self._loader.revision
            if partition_count := partition_growth.worker_partition_count.get():
                await partition_growth.verify_count(connection, partition_count)
                self._cluster_id = await kafka_cluster.verify_unmoved(connection, self._cluster_id)
        self._polled_at, self._expires_at = started_at, started_at + lease_seconds
        self._lease_renewed.set()
        self._lease_duration.record_poll(monotonic() - started_at)

    async def _is_unchanged(self, connection: Connection) -> bool:
        """Return True if the cached revision is current and the server is not a standby.

        Runs `check` concurrently, to save a round trip.
        """
        query = (
            f"select from installation where revision = {self._loader.revision:d} and not pg_is_in_recovery()"
        )
        if self.check is None:
            return await query_has_rows(connection, query, POLL_TIMEOUT_SECONDS)
        check_task = asyncio.ensure_future(self.check(self.pool))
        try:
            is_unchanged = await query_has_rows(connection, query, POLL_TIMEOUT_SECONDS)
            await asyncio.wait_for(check_task, POLL_TIMEOUT_SECONDS)
        finally:
            check_task.cancel()
        return is_unchanged

    async def _wait_for_next_poll(self) -> None:
        now = monotonic()
        is_active = (
            now - self._requested_at < IDLE_POLL_INTERVAL_SECONDS
            or self._lease_duration.poll_seconds > MAX_ON_DEMAND_POLL_SECONDS
        )
        interval = (
            POLL_INTERVAL_SECONDS - self._lease_duration.poll_seconds
            if is_active
            else IDLE_POLL_INTERVAL_SECONDS
        )
        await wait_for_event(self._poll_requested, interval)
