"""A process stops at what a later release has stored, and skips none of it."""

import pytest

from tests.support.waiting import wait_until

NEWER_RECORD = {"formatVersion": 3, "items": []}


async def wait_for_exit(run):
    await wait_until(lambda: run.process.poll() is not None)
    assert run.process.returncode != 0


async def test_a_newer_schema_stops_a_running_process_and_migrate(new_engine):
    engine = await new_engine(partitions=1)
    run = await engine.start("sequencer")
    await engine.db.execute(
        "insert into migrations values (99); update installation set revision = revision + 1"
    )
    await wait_for_exit(run)
    assert "schema version 99" in engine.read_log()
    assert "schema version 99" in (await engine.run_cli("migrate")).stderr


@pytest.mark.parametrize(
    ("topic", "role"),
    [
        ("deliveries", "sender"),
        pytest.param("attempts", "projector", marks=pytest.mark.slow),
        pytest.param("events", "fanout", marks=pytest.mark.slow),
        pytest.param("markers", "api", marks=pytest.mark.slow),
    ],
)
async def test_a_record_of_a_newer_format_stops_its_reader_before_that_offset(new_engine, topic, role):
    engine = await new_engine(partitions=1)
    await engine.produce(topic, NEWER_RECORD)
    await wait_for_exit(engine.spawn(role))
    assert f"The `{topic}` topic has a record of format version 3" in engine.read_log()
    assert await engine.db.fetchval("select max(next_offset) from checkpoints") == 0
