"""Retries and reports statements that are blocked because PostgreSQL is read-only or a table is locked."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

import asyncpg
import structlog

from tidings.core.errors import UnavailableError
from tidings.settings import Settings
from tidings.storage.pool import UNAVAILABLE_ERRORS, Pool, open_pool
from tidings.telemetry import heartbeat

RETRY_INTERVAL_SECONDS = 1
MONITOR_INTERVAL_SECONDS = 2
MONITOR_QUERY_TIMEOUT_SECONDS = 10
UNRESPONSIVE_TIMEOUT_SECONDS = 30

# The server refused or aborted the statement and rolled it back, so repeating it is safe.
RETRYABLE_ERRORS = (
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.LockNotAvailableError,
    asyncpg.DeadlockDetectedError,
    asyncpg.QueryCanceledError,
)

_MONITOR_QUERY = """
    select pg_is_in_recovery(), (
        select coalesce(l.relation::regclass::text, l.locktype)
        from pg_stat_activity a, lateral (select * from pg_locks where pid = a.pid and not granted offset 0) l
        where a.application_name = current_setting('application_name') and a.datname = current_database()
            and a.wait_event_type = 'Lock' and a.query_start < now() - interval '2 seconds'
        order by a.query_start limit 1
    )
"""

log = structlog.get_logger()


def _report_wait(source: object, reason: str | None) -> None:
    """Show `reason` in `/readyz`, and log it if it is new. None clears the reason that `source` reported."""
    previous_reasons = heartbeat.get_blocking_reasons()
    heartbeat.set_blocked(source, reason)
    if reason and reason not in previous_reasons:
        log.warning("waiting for PostgreSQL", reason=reason)
    elif previous_reasons and not heartbeat.get_blocking_reasons():
        log.info("no longer waiting for PostgreSQL")


async def retry_while_blocked[T](pool: Pool, operation: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `operation`, retrying for as long as it raises one of `RETRYABLE_ERRORS`."""
    source, has_failed = object(), False
    try:
        while True:
            try:
                return await operation()
            except RETRYABLE_ERRORS as error:
                if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
                    await pool.expire_connections()
                    _report_wait(source, "PostgreSQL is read-only")
                else:
                    _report_wait(source, f"PostgreSQL aborted a statement: {error.args[0]}")
                has_failed = True
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
    finally:
        if has_failed:
            _report_wait(source, None)


async def restart_on_retryable_error(pool: Pool, run_loop: Callable[[], Awaitable[None]]) -> None:
    """Run `run_loop`, which is an infinite loop.

    After one of `RETRYABLE_ERRORS`, wait until PostgreSQL accepts writes, and then restart `run_loop`.
    """

    async def require_writable() -> None:
        await pool.execute("delete from lease_extensions where false")

    while True:
        try:
            return await run_loop()
        except RETRYABLE_ERRORS as error:
            log.warning("PostgreSQL aborted a statement", error=error.args[0])
        await asyncio.sleep(RETRY_INTERVAL_SECONDS)
        await retry_while_blocked(pool, require_writable)


async def monitor_database(settings: Settings) -> None:
    """Report three conditions in `/readyz`: a lock wait in this process, a standby, an unresponsive server.

    Raises UnavailableError after UNRESPONSIVE_TIMEOUT_SECONDS without a response. Unlike a statement timeout,
    the monitor distinguishes a lock wait from an unresponsive server. It uses a dedicated connection, because
    blocked statements may occupy every connection of the main pool.
    """
    responded_at = monotonic()
    async with open_pool(settings, size=1, timeout=MONITOR_QUERY_TIMEOUT_SECONDS) as pool:
        while True:
            await asyncio.sleep(MONITOR_INTERVAL_SECONDS)
            try:
                async with asyncio.timeout(UNRESPONSIVE_TIMEOUT_SECONDS):
                    [(is_standby, lock_name)] = await pool.fetch(_MONITOR_QUERY)
            except UNAVAILABLE_ERRORS as error:
                reason: str | None = f"PostgreSQL does not answer: {error!r}"
                if monotonic() - responded_at > UNRESPONSIVE_TIMEOUT_SECONDS:
                    raise UnavailableError(reason) from None
            else:
                responded_at = monotonic()
                reason = lock_name and f"PostgreSQL has a lock on {lock_name}"
                if is_standby:
                    reason = "PostgreSQL is read-only"
                    await pool.expire_connections()
            _report_wait(pool, reason)
