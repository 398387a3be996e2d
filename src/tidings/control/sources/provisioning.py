"""Finds the source topics whose ACLs `tidings topics` prints."""

import asyncio

import asyncpg

from tidings.core.errors import UnavailableError
from tidings.settings import Settings
from tidings.storage import sources
from tidings.storage.pool import open_pool

_TIMEOUT_SECONDS = 10


async def list_source_topics(settings: Settings) -> list[str]:
    """Return the topics of the stored sources. A database that has not been migrated has none."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS), open_pool(settings, size=1) as pool:
            return [source.topic for source in await sources.list_sources(pool)]
    except asyncpg.UndefinedTableError:
        return []
    except TimeoutError:
        raise UnavailableError(f"PostgreSQL did not respond in {_TIMEOUT_SECONDS} s.") from None
