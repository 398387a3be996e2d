"""Unique keys, erasures and forwarding, on the running engine."""

import asyncio
import uuid

import msgspec
import pytest

from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.control.erasure.service import Target, erase_target
from tidings.control.history.trace import trace_by_id
from tidings.core import clock
from tidings.core.ids import hash_parts, make_time_ordered_id
from tidings.core.marker_index import Markers
from tidings.core.offsets import PartitionId
from tidings.core.records import DUPLICATE, RecordOrigin
from tidings.kafka.batch_publisher import publish_batches
from tidings.kafka.codecs import decode_events
from tidings.kafka.reader import open_reader
from tidings.kafka.topology import get_partition
from tidings.kinds.messages.kind import MESSAGES
from tidings.pipeline.sequencer.unique_keys import UniqueKeyStore
from tidings.runtime import Runtime

PARTITION_COUNT = 4


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


@pytest.fixture
def runtime(engine):
    return Runtime(engine.settings, engine.db, PARTITION_COUNT)


def get_other_partition(stream):
    return (get_partition(stream, PARTITION_COUNT) + 1) % PARTITION_COUNT


async def wait_for_trace(runtime, id_, record_count):
    async def get_complete_trace():
        result = await trace_by_id(runtime, id_)
        return len(result.records) >= record_count and result

    return await wait_until(get_complete_trace, interval=0.1)


async def wait_for_outcomes(runtime, id_, record_count):
    result = await wait_for_trace(runtime, id_, record_count)
    return sorted(record.reason or record.outcome for record in result.records)


async def test_unkeyed_events_of_a_batch_share_a_partition(engine, tenant):
    """An event with a key or a Kafka key must stay on its record's partition, which preserves its order."""
    records, started_at = [], clock.get_time_ms()
    for index in range(40):
        id_, key = make_unique_id("m"), make_unique_id("k")
        for partition, kafka_key, members in (
            (index, None, {"type": "key.absent"}),
            (index, id_.encode(), {"type": "key.id", "id": id_}),
            (index, key.encode(), {"type": "key.kafka"}),
            (0, None, {"type": "key.message", "key": key}),
        ):
            value = msgspec.json.encode(tenant.build_message() | members)
            records.append((partition % PARTITION_COUNT, kafka_key, value))
    async for _ in publish_batches(engine.settings, "messages", records):
        pass

    async def read_events():
        start_times = {PartitionId("events", index): started_at for index in range(PARTITION_COUNT)}
        async with open_reader(engine.settings) as reader:
            events = [
                (record.partition, event)
                async for batch in reader.read_since(start_times)
                for record in batch
                for event in decode_events(record.value)
                if event.owner == f"project:{tenant.project}"
            ]
        return len(events) == len(records) and events

    def get_input_partition(event):
        if event.subject:
            return get_partition(event.subject, PARTITION_COUNT)
        return int(event.record_origin.split(":")[0])

    events = await wait_until(read_events)
    moved_types = {event.type for partition, event in events if partition != get_input_partition(event)}
    assert moved_types == {"key.absent", "key.id"}


async def test_a_rejected_first_record_does_not_set_the_parent(engine, tenant, runtime):
    parent_id, payment_id = make_unique_id("parent"), make_unique_id("pay")
    parent = {"paymentId": parent_id, "leg": 1, "legs": 2}
    await engine.produce(
        "payments",
        tenant.build_payment(parent_id, policyId="eu"),
        tenant.build_payment(payment_id, policyId="us", parent=parent),
        tenant.build_payment(payment_id, "attesting", parent=parent | {"paymentId": make_unique_id("other")}),
        tenant.build_payment(payment_id, "attesting"),
        tenant.build_payment(
            payment_id,
            id=payment_id + "-correction",
            parent=parent | {"paymentId": make_unique_id("correct")},
        ),
        tenant.build_payment(payment_id, "submitted", parent=parent),
        tenant.build_payment(payment_id, "submitted"),
        partition=get_other_partition(parent_id),
    )
    assert await wait_for_outcomes(runtime, payment_id, 6) == [
        *["NOT_ON_NETWORK"] * 2,
        *["PARENT_MISMATCH"] * 2,
        "POLICY_MISMATCH",
        "accepted",
    ]
    assert await wait_for_outcomes(runtime, payment_id + "-correction", 1) == ["accepted"]


async def test_erased_ids_are_new_data_and_only_the_version_continues(engine, tenant, receiver, runtime):
    payment_id, message_id, mock_endpoint = (
        make_unique_id("pay"),
        make_unique_id("msg"),
        receiver.create_endpoint(),
    )
    payment, message = (
        tenant.build_payment(payment_id, "completed", id="r1"),
        tenant.build_message(id=message_id, key="k"),
    )
    await engine.produce("payments", payment | {"policyId": "eu"}, partition=get_other_partition(payment_id))
    await engine.publish("messages", message)
    for id_ in payment_id, message_id:
        await wait_for_trace(runtime, id_, 1)

    await erase_target(runtime, Target(project=tenant.project), apply=True)
    await engine.operator.put(f"/admin/v1/projects/{tenant.project}", {"organizationId": tenant.organization})
    tenant.key = await tenant.create_api_key()
    await asyncio.gather(
        tenant.create_payment_webhook(mock_endpoint), tenant.create_message_endpoint(mock_endpoint)
    )
    await engine.produce("payments", payment, payment, partition=get_other_partition(payment_id))
    await engine.publish("messages", message, message)

    for id_ in payment_id, message_id:
        assert await wait_for_outcomes(runtime, id_, 2) == ["accepted", "repeated_id"]
    assert [
        request.json.get("version") or request.json["sequence"]
        for request in await mock_endpoint.wait_for_requests(2)
    ] == [
        2,
        2,
    ]


async def test_state_without_erasure_times_is_reset_unless_it_was_used_after_the_erasure(
    engine, tenant, runtime
):
    """The inserted rows have the formats that earlier releases stored."""
    owner, erased_id, active_id = (
        f"project:{tenant.project}",
        make_unique_id("erased"),
        make_unique_id("active"),
    )
    erased_at = clock.get_time_ms()
    await erase_target(runtime, Target(project=tenant.project), apply=True)
    await engine.publish("messages", tenant.build_message(id=(probe_id := make_unique_id("probe"))))
    await wait_for_trace(runtime, probe_id, 1)  # so that today's partitions of history exist
    active_at = clock.get_time_ms()
    for id_, type_, inserted_at in (
        (erased_id, "payment.completed", erased_at),
        (active_id, "payment.created", active_at),
    ):
        state = [3, type_, id_ == erased_id, False, None, False, b"", b""]
        name = hash_parts("payments", owner, id_)
        encoded_state = msgspec.msgpack.encode(["eu", "mainnet", state, []])
        await engine.db.execute("insert into stream_state values ($1, $2)", name, encoded_state)
        await engine.db.execute(
            "insert into unique_keys values ($1, '', null), ($2, $3, $4)",
            name,
            hash_parts("messages", owner, f"m_{id_}"),
            b"0:0@%d" % inserted_at,
            inserted_at + clock.DAY_MS,
        )
    await engine.db.execute(
        """insert into record_outcomes (id, kind, record_origin, outcome, reason, owner, subject)
        values ($1, 'payments', '0:0', 'accepted', 'nothing_to_report', $2, $3)""",
        make_time_ordered_id(active_at, active_id),
        owner,
        active_id,
    )

    await engine.publish(
        "payments", *(tenant.build_payment(id_, "submitted") for id_ in (erased_id, active_id))
    )
    await engine.publish("messages", *(tenant.build_message(id=f"m_{id_}") for id_ in (erased_id, active_id)))

    assert await wait_for_outcomes(runtime, f"m_{erased_id}", 1) == ["accepted"]
    assert await wait_for_outcomes(runtime, f"m_{active_id}", 1) == ["repeated_id"]
    for id_, record_count, policy in (erased_id, 1, "default"), (active_id, 2, "eu"):
        await wait_for_trace(runtime, id_, record_count)
        rows = await engine.db.fetch("select version, policy from events where subject = $1", id_)
        assert [tuple(row) for row in rows] == [(4, policy)]


async def test_concurrent_sequencers_agree_on_each_id(engine):
    project_id = make_unique_id("prj")

    async def get_accepted_ids(partition):
        origin = RecordOrigin(partition, 0, clock.get_time_ms())
        records = [{"projectId": project_id, "type": "t", "data": 1, "id": id_} for id_ in range(500)]
        parsed_records = [MESSAGES.parse_record(msgspec.json.encode(record), origin) for record in records]
        results = await UniqueKeyStore(engine.db).resolve_records(
            [(parsed, origin) for parsed in parsed_records], Markers()
        )
        return [int(result.id) for result in results if result != DUPLICATE]

    id_lists = await asyncio.gather(*map(get_accepted_ids, range(PARTITION_COUNT)))
    assert sorted(id_ for ids in id_lists for id_ in ids) == list(range(500))


async def test_a_record_republished_with_forwarding_headers_is_not_dropped(engine, tenant, runtime):
    key = make_unique_id("key")
    target_partition = get_partition(key, PARTITION_COUNT)
    await engine.produce(
        "messages", tenant.build_message("original", key=key), partition=get_other_partition(key)
    )
    await wait_for_trace(runtime, key, 1)
    async with open_reader(engine.settings) as reader:
        batches = reader.read_since({PartitionId("messages", target_partition): 0})
        [forwarded_record] = [
            record async for batch in batches for record in batch if key.encode() in (record.value or b"")
        ]

    corrected = forwarded_record.value.replace(b"original", b"corrected")
    await engine.produce(
        "messages",
        corrected,
        forwarded_record.value,
        partition=target_partition,
        headers=list(forwarded_record.headers),
    )
    await engine.produce(
        "messages", tenant.build_message("last", key=key), partition=get_other_partition(key)
    )

    async def get_event_types():
        types = [event.type for event in (await trace_by_id(runtime, key)).events]
        return "last" in types and types

    assert await wait_until(get_event_types, interval=0.1) == ["original", "corrected", "last"]
    assert await wait_for_outcomes(runtime, key, 4) == [*["accepted"] * 3, "repeated_forward"]


async def test_a_binary_id_header_is_converted_to_hex(engine, tenant, runtime):
    id_, key = uuid.UUID(int=uuid.uuid4().int >> 8), make_unique_id("key")
    message = tenant.build_message(key=key)
    await engine.produce("messages", message, partition=get_other_partition(key), headers=[("id", id_.bytes)])
    [record] = (await wait_for_trace(runtime, key, 1)).records
    assert (record.outcome, record.id) == ("accepted", id_.hex)


async def test_trace_and_erase_find_a_rejected_record_by_its_header_key_or_oversized_value(
    engine, tenant, runtime
):
    header_id, key, large_id = make_unique_id("header"), make_unique_id("key"), make_unique_id("large")
    invalid = {"projectId": tenant.project}
    await engine.produce("messages", invalid, key=key.encode(), headers=[("id", header_id.encode())])
    await engine.produce("messages", {"data": "x" * 300_000, **invalid, "id": large_id})
    await wait_for_trace(runtime, header_id, 1)
    for id_, code in (header_id, "INVALID_RECORD"), (key, "INVALID_RECORD"), (large_id, "RECORD_TOO_LARGE"):
        assert await wait_for_outcomes(runtime, id_, 1) == [code]

    await erase_target(runtime, Target(project=tenant.project), apply=True)

    assert [(await trace_by_id(runtime, id_)).has_results for id_ in (header_id, key, large_id)] == [
        False
    ] * 3


async def test_trace_names_an_owner_or_policy_that_does_not_exist(engine, tenant, runtime):
    unknown_id = make_unique_id("typo")
    cases = [
        ("messages", tenant.build_message(projectId=unknown_id), f"No such project exists: `{unknown_id}`."),
        (
            "audit",
            tenant.build_audit_record(organizationId=unknown_id),
            f"No such organization exists: `{unknown_id}`.",
        ),
        (
            "audit",
            tenant.build_audit_record(organizationId=None, enterpriseId=unknown_id),
            f"No such enterprise exists: `{unknown_id}`.",
        ),
        (
            "payments",
            tenant.build_payment(policyId=unknown_id),
            f"No such policy exists in project `{tenant.project}`: `{unknown_id}`.",
        ),
        ("payments", tenant.build_payment("pay_2"), None),
    ]
    for index, (kind, record, _) in enumerate(cases):
        await engine.produce(kind, record | dict.fromkeys(("id", "uid"), f"{unknown_id}-{index}"))
    for index, (_, _, expected) in enumerate(cases):
        await wait_for_trace(runtime, f"{unknown_id}-{index}", 1)
        [event] = (await engine.operator.get(f"/admin/v1/trace/{unknown_id}-{index}"))["events"]
        assert event["message"] == expected
    assert cases[0][2] in " ".join((await engine.run_cli("trace", f"{unknown_id}-0")).stdout.split())


async def test_a_non_ascii_type_reaches_a_format_that_puts_it_in_a_header(engine, tenant, receiver):
    mock_endpoint, type_ = receiver.create_endpoint(), "注文/créé"
    await tenant.create_message_endpoint(mock_endpoint, format="outpost-standard", types=["*/créé"])
    await engine.publish("messages", tenant.build_message(type_))
    assert (await mock_endpoint.wait_for_requests())[0].headers["webhook-topic"] == type_


async def test_publishing_with_an_unknown_policy_is_rejected(engine, tenant):
    await tenant.create_api_key("eu")
    records = [tenant.build_payment("pay_1", policyId="eu"), tenant.build_payment("pay_2", policyId="ue")]
    response = await engine.operator.call("POST", "/v1/publish/payments", records)
    assert response.status_and_code == (400, "UNKNOWN_POLICY") and response.json["error"]["index"] == 1
    result = await engine.run_cli(
        "publish", "payments", "-", stdin=b"\n".join(map(msgspec.json.encode, records))
    )
    assert result.returncode == 1 and "Line 2: `policyId` is `ue`" in result.stderr
    assert not [
        value for value in await engine.read_records("payments") if tenant.project.encode() in (value or b"")
    ]
