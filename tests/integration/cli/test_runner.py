"""A command prints nothing about the reconnection attempts of its database pool."""

import asyncio

import asyncpg

from tests.support.waiting import wait_until
from tidings.cli.runner import run_async


async def test_a_failed_reconnection_in_the_background_logs_no_traceback(servers, caplog):
    _, database_url = servers
    connect_count = 0

    async def connect_only_once(*args, **kwargs):
        nonlocal connect_count
        connect_count += 1
        if connect_count > 1:
            raise ConnectionRefusedError
        return await asyncpg.connect(*args, **kwargs)

    async def lose_connection():
        async with asyncpg.create_pool(database_url, min_size=1, connect=connect_only_once) as pool:
            (await pool.acquire()).terminate()
            await wait_until(lambda: connect_count > 1)

    await asyncio.to_thread(run_async, lose_connection())
    assert caplog.text == ""
