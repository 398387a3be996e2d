"""Which rows of `endpoint_health` a sender loads."""

import asyncio
import uuid

import pytest

from tests.support.engine import Engine
from tidings.core.endpoint_health import Health
from tidings.storage.endpoint_health import load_health, save_health
from tidings.tasks import CHUNK_SIZE

COUNTED_SINCE = 1000


@pytest.fixture(scope="module")
async def db(servers, receiver):
    async with Engine(servers, receiver) as engine:
        yield engine.db


async def test_an_idle_healthy_endpoint_and_another_senders_endpoint_are_not_loaded(db):
    expected = {
        str(uuid.uuid4()): health
        for health in (
            Health(consecutive_failed_attempts=1),
            Health(consecutive_dead_deliveries=1),
            Health(failing_since=1),
            Health(disabled=True, disabled_reason="gone"),
            Health(failing_notified=True),
            Health(generation=1),
            Health(counted_until=COUNTED_SINCE),
        )
    }
    idle_id, foreign_id = str(uuid.uuid4()), str(uuid.uuid4())
    idle = Health(last_attempt_at=1, last_status=200, counted_until=COUNTED_SINCE - 1)
    rows = expected | {idle_id: idle, foreign_id: Health(consecutive_failed_attempts=1)}
    await save_health(db, rows)
    assert await load_health(db, (rows.keys() - {foreign_id}).__contains__, COUNTED_SINCE) == expected


async def test_other_tasks_run_while_many_rows_are_loaded(db):
    await save_health(db, {str(uuid.uuid4()): Health(generation=1) for _ in range(3 * CHUNK_SIZE)})
    unyielded_rows, row_counts = [], []

    def record_row(internal_id):
        if not unyielded_rows:
            asyncio.get_running_loop().call_soon(unyielded_rows.clear)
        unyielded_rows.append(internal_id)
        row_counts.append(len(unyielded_rows))
        return True

    assert len(await load_health(db, record_row, COUNTED_SINCE)) >= 3 * CHUNK_SIZE
    assert max(row_counts) == CHUNK_SIZE
