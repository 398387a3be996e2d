"""Queries on an endpoint's deliveries, and signature verification with the Standard Webhooks library."""

from compression import zstd
from datetime import datetime

from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.storage.event_bodies import decode_body


async def wait_for_terminal_deliveries(engine, endpoint, count):
    """Returns the endpoint's latest deliveries, once there are at least `count` and none is pending."""

    async def get_if_all_terminal():
        deliveries = (await engine.operator.get("/v1/deliveries", endpointId=endpoint["id"]))["items"]
        return (
            len(deliveries) >= count
            and all(delivery["state"] != "pending" for delivery in deliveries)
            and deliveries
        )

    return await wait_until(get_if_all_terminal, interval=0.1)


async def get_outcomes(engine, endpoint, count):
    """Returns a sorted (type, reason or state) pair for each delivery, once none is pending."""
    deliveries = await wait_for_terminal_deliveries(engine, endpoint, count)
    return sorted((delivery["type"], delivery["reason"] or delivery["state"]) for delivery in deliveries)


async def wait_for_complete_history(engine):
    """Waits until every stage's watermark passes the time of the call."""
    query, now = "select min(coalesce(watermark, 0)) > $1 from checkpoints", clock.get_time_ms()
    await wait_until(lambda: engine.db.fetchval(query, now), interval=0.2)


async def get_traced_outcome(engine, endpoint, record_id):
    """Returns the reason or state that `trace` shows for a record's delivery, once it is not pending."""

    async def get_if_terminal():
        response = await engine.operator.call("GET", f"/admin/v1/trace/{record_id}")
        for event in response.json.get("events", []):
            for delivery in event["deliveries"]:
                if delivery["endpointId"] == endpoint["id"] and delivery["state"] != "pending":
                    return delivery["reason"] or delivery["state"]
        return None

    return await wait_until(get_if_terminal, interval=0.1)


async def has_event_containing(engine, text):
    rows = await engine.db.fetch("select body from events")
    return any(text.encode() in decode_body(row["body"]) for row in rows)


async def find_tables_containing(engine, text):
    """Return the tables that contain `text` in a text or bytea column, or in a compressed event."""
    tables = {"events"} if await has_event_containing(engine, text) else set()
    for (table,) in await engine.db.fetch("select tablename from pg_tables where schemaname = 'public'"):
        query = f"select from {table} t where strpos(t::text, $1) > 0 or strpos(t::text, $2) > 0 limit 1"
        if await engine.db.fetch(query, text, text.encode().hex()):
            tables.add(table)
    for table in "backlog", "backlog_events":
        rows = await engine.db.fetch(f"select event from {table} where event is not null")
        if any(text.encode() in zstd.decompress(row["event"]) for row in rows):
            tables.add(table)
    return tables


async def get_attempts(engine, delivery):
    return (await engine.operator.get(f"/v1/deliveries/{delivery['id']}"))["attempts"]


def parse_unix_seconds(rfc3339):
    return datetime.fromisoformat(rfc3339).timestamp()


def has_valid_signature(secret, request):
    try:
        Webhook(secret).verify(request.body, dict(request.headers))
    except WebhookVerificationError:
        return False
    return True
