"""The migration adds the messages that the earlier release stored to their projects' feeds."""

import random

import pytest

from tests.support.factories import NOW
from tidings.core.ids import get_id_timestamp, make_time_ordered_id
from tidings.core.message_feed import decode_segments, get_min_position
from tidings.storage import message_feed, schema

INSERT_EVENT_SQL = """
    insert into events
        (id, profile, owner, type, taken_at, created_at, subject, version, endpoint, body, scheduled, notice)
    values ($1, $2, $3, $4, $5, $5, $6, $7, $8, '{}', false, false)
"""


@pytest.fixture
async def release_db(engine):
    """A connection to the earlier release's tables, in a transaction that is rolled back."""
    async with engine.db.acquire() as connection:
        await connection.execute("begin; create schema release; set local search_path = release")
        try:
            await connection.execute(schema.read_migrations()[1])
            await connection.execute(
                f"""insert into installation (topic_prefix, partitions) values ('test', 1);
                create table events_1 partition of events
                    for values from (minvalue) to ('{make_time_ordered_id(2 * NOW)}')"""
            )
            yield connection
        finally:
            await connection.execute("rollback")


async def test_stored_messages_are_listed_once_and_each_key_in_order(release_db):
    generator, rows = random.Random(1), []
    for number in range(450):
        timestamp = NOW + generator.randrange(3)  # so that neither time nor id follows a key's sequence
        owner, key = f"project:{generator.choice('aaé')}", generator.choice([None, "k1", "k2"])
        id_ = make_time_ordered_id(timestamp, str(number))
        rows.append((id_, "messages", owner, generator.choice("xyz"), timestamp, key, key and number, None))
    payment_id, test_id = make_time_ordered_id(NOW, "payment"), make_time_ordered_id(NOW, "test")
    unlisted_rows = [
        (payment_id, "payments", "project:a", "x", NOW, "k1", 1, None),
        (test_id, "messages", "project:a", "webhook.test", NOW, None, None, test_id),
    ]
    await release_db.executemany(INSERT_EVENT_SQL, rows + unlisted_rows)

    await release_db.execute(schema.read_migrations()[2])

    for owner, type_ in ("project:a", None), ("project:a", "x"), ("project:é", None):
        feed = await message_feed.read_slice(release_db, owner, type_, 0, 100)
        entries = list(decode_segments(feed.segments))
        keys = {row[0]: row[5] for row in rows if row[2] == owner and type_ in (None, row[3])}
        assert sorted(entry.event_id for entry in entries) == sorted(keys)
        for key in "k1", "k2":
            listed_ids = [entry.event_id for entry in entries if keys[entry.event_id] == key]
            assert listed_ids == [id_ for id_ in keys if keys[id_] == key]
        positions = [entry.position for entry in entries]
        assert positions == sorted(set(positions))
        assert positions[-1] <= feed.last_position
        assert all(entry.position > get_min_position(get_id_timestamp(entry.event_id)) for entry in entries)
