"""The PostgreSQL connection pool. The pool uses no session state, so it works through PgBouncer."""

import os
import re
import secrets
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import asyncpg
from asyncpg.pgproto.pgproto import UUID

from tidings.core.errors import UnavailableError
from tidings.settings import Settings
from tidings.storage.connection_url import build_connect_arguments, create_url_error

if TYPE_CHECKING:
    from asyncpg.pool import PoolConnectionProxy

    type Pool = asyncpg.Pool[asyncpg.Record]
    type Connection = asyncpg.Connection[asyncpg.Record] | PoolConnectionProxy[asyncpg.Record]
    type Db = Pool | Connection
else:
    Pool = asyncpg.Pool
    Connection = Db = asyncpg.Connection

# These errors mean that the database is unavailable, not that the query is wrong.
UNAVAILABLE_ERRORS = (
    ConnectionError,  # `_open_connection` converts every network error to this type
    TimeoutError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,  # the server closed an idle connection, and asyncpg has not noticed yet
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.DeadlockDetectedError,
    asyncpg.LockNotAvailableError,  # the server's `lock_timeout`
)
# PgBouncer uses SQLSTATE 08P01 for both a rejected login and an outage, so only the message text differs.
_PGBOUNCER_REJECTION = re.compile(
    "authentication failed|no such (database|user)|SSL required|unsupported startup"
)
NULL_TEXT = r"\N"
# With the pid appended, the name is unique to a process, which can then find its own sessions in
# `pg_stat_activity`. Forked workers share the prefix.
_APPLICATION_NAME_PREFIX = f"tidings-{secrets.token_hex(4)}"


async def _register_uuid_codec(connection: Connection) -> None:
    await connection.set_type_codec(
        "uuid",
        schema="pg_catalog",
        format="binary",  # asyncpg's `COPY` supports only binary codecs
        encoder=lambda text: UUID(str(text)).bytes,
        decoder=lambda raw: str(UUID(raw)),
    )


async def _skip_reset(connection: Connection) -> None:
    """Replace asyncpg's reset query with a no-op, because no session state is used."""


async def _open_connection(*args: Any, **kwargs: Any) -> asyncpg.Connection[asyncpg.Record]:
    """Connect to PostgreSQL.

    Raises ConfigurationError if the URL is wrong. Raises one of `UNAVAILABLE_ERRORS` if a retry may succeed.
    """
    try:
        connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(*args, **kwargs)
    except ssl.SSLCertVerificationError as error:
        cause = error.verify_message.strip(".")
        problem = f"names a server that fails verification against `sslrootcert`: {cause}"
    except ssl.SSLError as error:
        if error.library not in ("X509", "PEM") and "PEM lib" not in str(error):
            raise ConnectionError(f"the TLS handshake failed: {error}") from None
        problem = f"names a certificate or key file that is invalid: {error}"
    except OSError as error:
        # asyncpg has no exception type for a server that refuses TLS.
        if "rejected SSL upgrade" not in str(error):
            raise ConnectionError(repr(error)) from None
        problem = "requires TLS in `sslmode`, which the server does not offer"
    except asyncpg.ClientConfigurationError as error:
        problem = f"is not valid: {str(error).splitlines()[0]}"
    except ValueError:  # its text may quote the password
        problem = "is not a valid PostgreSQL URL"
    except asyncpg.PostgresError as error:
        from_pgbouncer = isinstance(error, asyncpg.ProtocolViolationError)
        if isinstance(error, UNAVAILABLE_ERRORS) and not (
            from_pgbouncer and _PGBOUNCER_REJECTION.search(str(error))
        ):
            raise
        problem = f"was refused: {error}"
    else:
        return connection
    raise create_url_error(problem)


@asynccontextmanager
async def open_pool(settings: Settings, *, size: int = 4, timeout: float | None = 30) -> AsyncIterator[Pool]:
    """Open a pool of up to `size` connections. The connections return UUIDs as strings.

    `timeout` is in seconds per statement. Raises UnavailableError if PostgreSQL is unavailable. Raises
    ConfigurationError if `settings.database_url` is invalid or the server rejects the login.
    """
    try:
        pool = await asyncpg.create_pool(
            min_size=1,
            max_size=size,
            connect=_open_connection,
            init=_register_uuid_codec,
            reset=_skip_reset,
            # Without a statement cache, each query is planned with the table's current statistics.
            statement_cache_size=0,
            command_timeout=timeout,
            **build_connect_arguments(settings.database_url, f"{_APPLICATION_NAME_PREFIX}-{os.getpid()}"),
        )
    except UNAVAILABLE_ERRORS as error:
        reason = str(error) or repr(error)
        raise UnavailableError(f"PostgreSQL does not answer at TIDINGS_DATABASE_URL: {reason}") from None
    try:
        yield pool
    finally:
        pool.terminate()


async def query_has_rows(db: Db, query: str, timeout: float | None = None) -> bool:
    """Return True if `query` yields a row. `query` takes no parameters, so it needs only one round trip."""
    return await db.execute(query, timeout=timeout) != "SELECT 0"


async def fetch_text_rows(db: Db, query: str, timeout: float | None = None) -> list[list[str]]:
    """Run `query` in one round trip (`fetch` takes two), and return its rows with every value as text.

    `query` takes no parameters, so it must contain no untrusted input. NULL is returned as `NULL_TEXT`. The
    selected values must contain no control character or backslash. So select a `bytea` column as
    `encode(column, 'hex')`.
    """
    output = bytearray()

    async def append_chunk(chunk: bytes) -> None:
        output.extend(chunk)

    await db.copy_from_query(query, output=append_chunk, timeout=timeout)
    return [line.split("\t") for line in output.decode().splitlines()]


@asynccontextmanager
async def transaction(pool: Pool) -> AsyncIterator[Connection]:
    try:
        async with pool.acquire() as connection, connection.transaction():
            yield connection
    except asyncpg.ReadOnlySQLTransactionError:
        await pool.expire_connections()  # after a failover, only a new connection reaches the primary
        raise
