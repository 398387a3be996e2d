"""Measures one page of `GET /v1/messages`, with few stored messages and with many."""

from itertools import batched

from tests.bench.stopwatch import Stopwatch
from tests.support.factories import reduce_to_event
from tests.support.tenants import Tenant
from tidings.core import clock
from tidings.core.marker_index import Markers
from tidings.core.projection import HistoryBatch
from tidings.core.records import RecordOrigin
from tidings.kinds.messages.kind import MESSAGES
from tidings.storage import history_writer, message_feed
from tidings.storage.pool import transaction

SMALL_COUNT, LARGE_COUNT = 5000, 5_000_000
DAYS = 30
ROUNDS = 31
BATCH_SIZE = 5000
RARE_COUNT = 100  # messages of the rare type, evenly spread, so that its one page spans all of history


async def store_messages(db, tenant, count, start_time):
    """Writes `count` messages over DAYS days with the projector's functions, which is faster than Kafka."""

    def make_event(number):
        is_rare = number % (count // RARE_COUNT) == 0
        record = tenant.build_message("rare" if is_rare else f"common.{number % 3}", {"number": number})
        timestamp = start_time + DAYS * clock.DAY_MS * number // count
        return reduce_to_event(MESSAGES, record, RecordOrigin(0, number, timestamp))

    for events in batched(map(make_event, range(count)), BATCH_SIZE, strict=False):
        history = HistoryBatch()
        history.events = {event.id: event for event in events}
        async with transaction(db) as tx:
            inserted_ids = await history_writer.LIVE_WRITER.write_batch(tx, history, Markers())
            await message_feed.append_messages(tx, events, inserted_ids, events[-1].log_append_time)


async def time_pages(tenant, start_time):
    stopwatch = Stopwatch()
    middle = clock.format_rfc3339(start_time + DAYS * clock.DAY_MS // 2)
    cursor = (await tenant.key.get("/v1/messages", since=middle))["nextCursor"]
    for name, query, expected_count in [
        ("first page", {}, 100),
        ("since", {"since": middle}, 100),
        ("cursor", {"cursor": cursor}, 100),
        ("common type", {"cursor": cursor, "type": "common.1"}, 100),
        ("rare type", {"type": "rare"}, RARE_COUNT),
        ("absent type", {"type": "absent"}, 0),
    ]:
        for _ in range(ROUNDS):
            page = await stopwatch.time_call(name, tenant.key.get("/v1/messages", **query))
            assert len(page["items"]) == expected_count, name
    return stopwatch.get_median_milliseconds()


async def measure_polling(bench):
    db, now, metrics = bench.engine.db, clock.get_time_ms(), {}
    start_time = now - DAYS * clock.DAY_MS
    await history_writer.create_partitions(db, range(start_time // clock.DAY_MS, now // clock.DAY_MS + 1))
    for count in SMALL_COUNT, max(int(LARGE_COUNT * bench.scale), 2 * SMALL_COUNT):
        tenant = await Tenant.create(bench.engine)
        await store_messages(db, tenant, count, start_time)
        await db.execute("vacuum analyze", timeout=1800)
        for name, milliseconds in (await time_pages(tenant, start_time)).items():
            metrics[f"ms {name} of {count:,}"] = milliseconds
    return metrics
