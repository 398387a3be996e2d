"""Each key of an ordered endpoint has exactly one unblocked backlog row: its first."""

import random
from types import SimpleNamespace

import msgspec

from tests.support.tenants import make_unique_id
from tidings.core.config import Config
from tidings.core.events import Delivery, Event
from tidings.core.ids import make_delivery_id, make_time_ordered_id
from tidings.pipeline.sender import backlog_writer
from tidings.pipeline.sender.backlog_writer import BacklogWriter
from tidings.pipeline.sender.state import EndpointState, PendingDelivery
from tidings.storage import backlog
from tidings.storage.backlog_queues import BLOCKED_OFFSET

PARTITION = 99  # no sender owns it


def make_pending(state, key, version, run):
    event = Event(
        id=make_time_ordered_id(5, key, str(version)),
        kind="messages",
        owner="project:p",
        type="t",
        log_append_time=5,
        created_at=5,
        body=msgspec.Raw(b"1"),
        subject=key,
        version=version,
    )
    id_ = make_delivery_id(event.id, state.internal_id)
    delivery = Delivery(id=id_, endpoint=state.internal_id, generation=0, expires_at=9, event=event, run=run)
    return PendingDelivery(delivery, state, 0)


async def get_empty_config():
    return Config()


async def test_only_the_first_row_is_unblocked_after_any_changes(engine, monkeypatch):
    monkeypatch.setattr(backlog_writer, "get_partition", lambda *_: PARTITION)
    state = EndpointState(make_time_ordered_id(0, make_unique_id("endpoint")), is_ordered=True)
    writer, generator = BacklogWriter(SimpleNamespace(wait_for_config=get_empty_config), 1), random.Random(1)
    query = f"""select array_agg(queue < {BLOCKED_OFFSET} order by sequence) from backlog
        where endpoint = $1 group by order_key"""
    async with engine.db.acquire() as tx:
        await tx.execute("begin")
        try:
            max_row_count = 0
            for run in range(40):
                for _ in range(6):
                    pending = make_pending(state, generator.choice("abc"), generator.randint(1, 5), run)
                    action = generator.choice(("store", "store", "retry", "delete", "erase"))
                    if action == "erase":
                        await backlog.delete_unlocked_rows(tx, state.internal_id, [pending.delivery.id])
                        continue
                    writer.store(pending)
                    if action == "retry":
                        pending.attempt_count = 1
                        writer.store(pending, 7)
                    elif action == "delete":
                        writer.delete(pending)
                writer.schedule_cleanup([PARTITION])
                await writer.take_snapshot()(tx)
                for (flags,) in await tx.fetch(query, state.internal_id):
                    assert flags == [True] + [False] * (len(flags) - 1), run
                    max_row_count = max(max_row_count, len(flags))
            assert max_row_count == 5
        finally:
            await tx.execute("rollback")


async def test_a_key_keeps_a_head_if_its_unconverted_first_row_is_stored_again_and_deleted(
    engine, monkeypatch
):
    monkeypatch.setattr(backlog_writer, "get_partition", lambda *_: PARTITION)
    state = EndpointState(make_time_ordered_id(0, make_unique_id("endpoint")))
    writer = BacklogWriter(SimpleNamespace(wait_for_config=get_empty_config), 1)
    async with engine.db.acquire() as tx:
        await tx.execute("begin")
        try:
            writer.store(make_pending(state, "a", 1, run=0))
            await writer.take_snapshot()(tx)
            state.is_ordered = True
            for version in 2, 1:
                writer.store(pending := make_pending(state, "a", version, run=1))
                await writer.take_snapshot()(tx)
            writer.delete(pending)
            await writer.take_snapshot()(tx)
            query = f"select sequence, queue < {BLOCKED_OFFSET} from backlog where endpoint = $1"
            assert [tuple(row) for row in await tx.fetch(query, state.internal_id)] == [(2, True)]
        finally:
            await tx.execute("rollback")
