"""Items in the internal topics that have the right shape, but values that no role could process."""

import json
from uuid import uuid4

from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.core.ids import make_time_ordered_id

LAST_ID = "ffffffff-ffff-7fff-8fff-ffffffffffff"


def build_malformed_records(owner, endpoint_internal_id):
    now = clock.get_time_ms()

    def create_id():
        return make_time_ordered_id(now, str(uuid4()))

    event = {"kind": "event", "id": create_id(), "profile": "messages", "owner": owner, "type": "malformed"}
    event |= {"takenAt": now, "createdAt": now, "body": {}}
    record_outcome = {
        "kind": "receipt",
        "id": "",
        "profile": "messages",
        "source": "0:0",
        "outcome": "rejected",
    }
    identity = {"id": "", "endpoint": endpoint_internal_id, "generation": 0}
    delivery = identity | {"expiresAt": now + clock.DAY_MS, "event": event}
    update = identity | {"event": event["id"], "at": now, "state": "dead", "attempts": 1}
    id_changes = [{"id": "x"}, {"id": create_id()[:-1]}, {"id": LAST_ID}]
    event_changes = [
        *id_changes,
        {"profile": "unknown"},
        {"type": "a\0"},
        {"endpoint": "x"},
        {"takenAt": 2**63},
        {"version": 2**63},
        {"subject": "".join(uuid4().hex for _ in range(300))},
    ]
    identity_changes = [*id_changes, {"endpoint": "x"}, {"run": 2**31}, {"generation": 2**31}]
    attempt = {"trigger": "event", "durationMs": 1}
    variants = [
        ("events", event, event_changes),
        ("events", record_outcome, [*({"reason": "x"} | change for change in id_changes), {"reason": "\0"}]),
        (
            "deliveries",
            delivery,
            [*identity_changes, *({"event": event | change} for change in event_changes)],
        ),
        (
            "deliveries",
            {"expiresAt": now + clock.DAY_MS, "event": event},
            [
                {"id": None, "endpoints": [recipient]}
                for recipient in (["x", 0], [endpoint_internal_id, 2**31], [endpoint_internal_id, 0, "\0"])
            ],
        ),
        ("attempts", update, [*identity_changes, {"event": "x"}, {"at": 2**63}, {"attempts": 2**31}]),
        (
            "attempts",
            update,
            [{"attempt": attempt | change} for change in ({"status": 2**31}, {"error": "\0"})],
        ),
    ]
    for topic, item, changes in variants:
        values = [
            json.dumps([item | {"id": create_id()} | change], separators=(",", ":")).encode()
            for change in changes
        ]
        yield topic, [*values, values[-1][:-20]]


async def test_malformed_items_stop_no_role_and_are_not_delivered(new_engine, receiver):
    engine = await new_engine(partitions=1)
    await engine.start()
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    endpoint_internal_id = await engine.db.fetchval(
        "select internal_id::text from endpoints where id = $1", endpoint["id"]
    )
    for topic, values in build_malformed_records(f"project:{tenant.project}", endpoint_internal_id):
        await engine.produce(topic, *values)
    produced_at = clock.get_time_ms()

    async def are_all_stages_caught_up():
        assert "restarting" not in engine.read_log()
        return await engine.db.fetchval("select min(watermark) > $1 from checkpoints", produced_at)

    await wait_until(are_all_stages_caught_up)
    await engine.produce("messages", tenant.build_message("valid"))
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    assert [request.json["type"] for request in mock_endpoint.requests] == ["valid"]
    assert "restarting" not in engine.read_log()
