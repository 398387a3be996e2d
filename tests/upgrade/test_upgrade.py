"""Everything that the earlier release stored, or left unfinished, is intact after an upgrade."""

import hmac
from collections import Counter
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest
from standardwebhooks import Webhook

from tests.support.operations_log import wait_for_log_entries
from tests.support.payment_webhooks import wait_for_polled_events
from tests.support.polling import Poller, assert_keys_in_order
from tests.support.waiting import wait_until
from tests.upgrade.release import UpgradableEngine, extract_release
from tests.upgrade.scenario import (
    ERASED_IDS,
    EXTRA_HEADERS,
    REPLAYED_COUNT,
    SEQUENCE_KEY,
    STAGES,
    URL_SUFFIX,
    Scenario,
)


@pytest.fixture(scope="module")
async def scenario(servers, receiver, tmp_path_factory):
    """The current engine, running on the data of the earlier release."""
    release_path = extract_release(tmp_path_factory.mktemp("release"))
    settings = {"partitions": 2, "message_retry_delays": ",".join(["2"] * 100)}
    async with UpgradableEngine(servers, receiver, release_path, **settings) as engine:
        scenario = Scenario(engine)
        await scenario.run_release()
        assert len(scenario.endpoints["messages"].mock_endpoint.requests) == STAGES.index("unsent")
        scenario.endpoints["retry_soon"].mock_endpoint.default_response = 200
        await engine.upgrade()
        await engine.start()
        await scenario.wait_for_deliveries("messages", "delivered", len(STAGES) + 1)
        yield scenario


def select_members(actual, saved):
    """`actual` without the members that `saved` lacks, since a response may gain members."""
    if isinstance(saved, dict):
        return {name: select_members(actual[name], value) for name, value in saved.items()}
    if isinstance(saved, list):
        return [select_members(*pair) for pair in zip(actual, saved, strict=True)]
    return actual


async def assert_history_is_unchanged(scenario):
    for saved in scenario.saved_deliveries:
        actual = await scenario.engine.operator.get(f"/v1/deliveries/{saved['id']}")
        assert select_members(actual, saved) == saved


async def get_payment_events(scenario, payment_id, count):
    requests = await scenario.endpoints["payments"].mock_endpoint.wait_for_requests(
        count, lambda request: request.json["data"]["paymentId"] == payment_id
    )
    return sorted((request.json["version"], request.json["type"]) for request in requests)


async def test_history_and_rejects_are_unchanged(scenario):
    await assert_history_is_unchanged(scenario)
    [reject] = (await scenario.engine.operator.get("/admin/v1/rejects"))["items"]
    assert "INVALID_JSON" in reject.values()


async def test_the_upgrade_is_in_the_operations_log_and_a_repeated_migrate_is_not(scenario):
    await scenario.engine.run_migrations()
    await scenario.engine.operator.put("/admin/v1/enterprises/ent_later", {"name": "Later"})
    await wait_for_log_entries(scenario.engine, target="ent_later")
    [entry] = await wait_for_log_entries(scenario.engine, operation="operator.migrate")
    assert entry["details"]["migrations"] == [2]
    assert "@" in entry["actor"]["name"]


async def test_work_left_in_each_stage_and_in_the_outbox_is_delivered_once(scenario):
    requests = scenario.endpoints["messages"].mock_endpoint.requests
    types = Counter(request.json["type"] for request in requests)
    assert [types[f"messages.{stage}"] for stage in STAGES] == [1] * len(STAGES)
    assert types["webhook.test"] == 1

    await scenario.wait_for_deliveries("audit", "delivered", len(STAGES))
    actors = [
        request.json["actor"]["user"]["uid"] for request in scenario.endpoints["audit"].mock_endpoint.requests
    ]
    assert Counter(actors) == Counter(f"actor-{stage}" for stage in STAGES)
    for stage in STAGES:
        assert await get_payment_events(scenario, f"pay_{stage}", 1) == [(1, "payment.created")]


async def test_polling_lists_the_messages_of_both_releases_except_erased_and_cancelled_ones(scenario):
    items = await Poller(scenario.tenant.key, type="messages.*").wait_for_items(len(STAGES))
    assert [item["type"] for item in items[: len(STAGES)]] == [f"messages.{stage}" for stage in STAGES]
    items = await Poller(scenario.tenant.key).read_to_end()
    assert_keys_in_order(items)
    types = Counter(item["type"] for item in items)
    assert types["replayed.sent"] == REPLAYED_COUNT
    assert types["erased.sent"] == types["tenant_paused.cancelled"] == 0


async def test_requests_keep_their_urls_headers_and_secrets(scenario):
    messages, payments, audit = (scenario.endpoints[name] for name in ("messages", "payments", "audit"))
    for request in messages.mock_endpoint.requests:
        assert request.path == urlsplit(messages.mock_endpoint.url).path + URL_SUFFIX
        assert {name: request.headers[name] for name in EXTRA_HEADERS} == EXTRA_HEADERS
        for secret in messages.secret, scenario.rotated_secret:
            Webhook(secret).verify(request.body, dict(request.headers))

    [request] = await audit.mock_endpoint.wait_for_requests(
        where=lambda request: b"actor-unread" in request.body
    )
    Webhook(audit.secret).verify(request.body, dict(request.headers))

    [request] = await payments.mock_endpoint.wait_for_requests(
        where=lambda request: b"pay_unread" in request.body
    )
    signed_content = f"{request.id}.{request.headers['X-Route-Timestamp']}.".encode() + request.body
    signature = hmac.digest(payments.secret.encode(), signed_content, "sha256").hex()
    assert request.headers["X-Route-Signature"] == f"v1={signature}"
    assert request.path == urlsplit(payments.mock_endpoint.url).path + URL_SUFFIX


async def test_keys_sessions_and_idempotency_keys_are_kept(scenario):
    tenant = scenario.tenant
    for api in tenant.key, tenant.user:
        assert (await api.call("GET", "/v1/endpoints", projectId=tenant.project)).status == 200
    for api in scenario.revoked_key, scenario.erased_tenant.key:
        assert (await api.call("GET", "/v1/endpoints")).status == 401

    response = await scenario.create_payment_endpoint(
        scenario.endpoints["payments"].mock_endpoint.url + URL_SUFFIX
    )
    assert response.status_and_code == (409, "SECRET_ALREADY_ISSUED")


async def test_endpoint_options_are_kept(scenario):
    for saved in scenario.saved_endpoints:
        actual = await scenario.tenant.key.get(f"/v1/endpoints/{saved['id']}")
        for name in "url", "types", "headerNames", "enabled", "createdAt":
            assert actual[name] == saved[name]


async def test_sequences_continue_and_used_ids_stay_used(scenario):
    tenant = scenario.tenant
    await scenario.engine.produce("audit", tenant.build_audit_record(uid="uid-projected"))
    await scenario.engine.produce(
        "messages",
        tenant.build_message("messages.duplicate", id="id-projected", key=SEQUENCE_KEY),
        tenant.build_message("messages.upgraded", key=SEQUENCE_KEY),
    )

    requests = await scenario.endpoints["messages"].mock_endpoint.wait_for_requests(
        len(STAGES) + 1, lambda request: request.json.get("key") == SEQUENCE_KEY
    )
    expected = [(number, f"messages.{stage}") for number, stage in enumerate((*STAGES, "upgraded"), 1)]
    assert sorted((request.json["sequence"], request.json["type"]) for request in requests) == expected

    async def has_duplicate():
        return any(item.get("outcome") == "duplicate" for item in await scenario.trace("uid-projected"))

    await wait_until(has_duplicate)


async def test_payments_continue_from_their_state(scenario):
    await scenario.engine.publish(
        "payments",
        scenario.tenant.build_payment("pay_midway", "created", id="observation-1"),
        scenario.tenant.build_payment("pay_midway", "submitted"),
        scenario.tenant.build_payment("pay_midway", "completed"),
        scenario.build_transfer(2, "completed"),
    )

    assert await get_payment_events(scenario, "pay_midway", 3) == [
        (1, "payment.created"),
        (2, "payment.submitted"),
        (3, "payment.completed"),
    ]
    assert await get_payment_events(scenario, "pay_parent", 3) == [
        (1, "payment.created"),
        (2, "payment.intermediate_received"),
        (3, "payment.completed"),
    ]


async def test_waiting_retries_keep_their_schedule(scenario):
    await scenario.wait_for_deliveries("retry_soon", "delivered", 1)
    requests = scenario.endpoints["retry_soon"].mock_endpoint.requests
    assert len(requests) > 1
    assert len({(request.id, request.body) for request in requests}) == 1

    assert len(scenario.endpoints["retry_later"].mock_endpoint.requests) == 1
    await scenario.wait_for_deliveries("retry_later", "pending", 1)


async def test_pauses_hold_until_resumed_and_a_cancellation_stays(scenario):
    engine, endpoints = scenario.engine, scenario.endpoints
    pauses = (await engine.operator.get("/admin/v1/status"))["pauses"]
    assert scenario.saved_pauses
    assert select_members(pauses, scenario.saved_pauses) == scenario.saved_pauses
    assert (
        endpoints["operator_paused"].mock_endpoint.requests
        == endpoints["tenant_paused"].mock_endpoint.requests
        == []
    )

    await engine.run_cli_json("resume", "--endpoint", endpoints["operator_paused"].id)
    await scenario.tenant.key.post(f"{endpoints['tenant_paused'].path}/resume")

    await scenario.wait_for_deliveries("tenant_paused", "cancelled", 1)
    for name in "operator_paused", "tenant_paused":
        await scenario.wait_for_deliveries(name, "delivered", 1)
        assert [request.json["type"] for request in endpoints[name].mock_endpoint.requests] == [
            f"{name}.sent"
        ]


async def test_a_disabled_endpoint_stays_disabled(scenario):
    await scenario.engine.publish("messages", scenario.tenant.build_message("disabled.upgraded"))

    async def are_both_skipped():
        deliveries = await scenario.list_deliveries("disabled", state="skipped")
        types = {delivery["type"] for delivery in deliveries if delivery["reason"] == "endpoint_disabled"}
        return types == {"disabled.sent", "disabled.upgraded"}

    await wait_until(are_both_skipped)
    assert scenario.endpoints["disabled"].mock_endpoint.requests == []


async def test_a_running_replay_finishes_without_duplicates(scenario):
    job = await scenario.engine.run_cli_json("replay", "status", scenario.replay_job_id)
    assert (job["state"], job["queued"]) == ("running", REPLAYED_COUNT)

    await scenario.tenant.key.post(f"{scenario.endpoints['replay_blocked'].path}/resume")

    async def is_done():
        job = await scenario.engine.run_cli_json("replay", "status", scenario.replay_job_id)
        return (job["state"], job["outcomes"]) == ("done", {"delivered": 2 * REPLAYED_COUNT})

    await scenario.endpoints["replay_blocked"].mock_endpoint.wait_for_requests(2 * REPLAYED_COUNT)
    await wait_until(is_done)
    for name in "replayed", "replay_blocked":
        request_counts = Counter(request.id for request in scenario.endpoints[name].mock_endpoint.requests)
        assert list(request_counts.values()) == [2] * REPLAYED_COUNT


async def test_a_rebuild_agrees_with_history_and_restores_nothing_erased(scenario):
    async def is_history_current():
        as_of = (await scenario.engine.operator.get(f"/admin/v1/trace/{SEQUENCE_KEY}"))["asOf"]
        return datetime.fromisoformat(as_of) > started_at

    started_at = datetime.now(UTC)
    await wait_until(is_history_current, interval=0.2)
    assert [await scenario.trace(identifier) for identifier in ERASED_IDS] == [[], [], []]

    result = await scenario.engine.run_cli_json("rebuild", "--yes")

    assert result["events"] > 0
    assert (result["removed"], result["added"]) == (0, 0)
    await assert_history_is_unchanged(scenario)
    assert [await scenario.trace(identifier) for identifier in ERASED_IDS] == [[], [], []]


async def test_a_retraction_rolls_back_the_stream_state_of_the_earlier_release(scenario):
    engine, tenant = scenario.engine, scenario.retracted_tenant
    arguments = "--project", tenant.project, "--type", "payment.completed", "--retract", "--yes"
    retraction = (await engine.run_cli_json("cancel", *arguments))["retraction"]
    assert [record["id"] for record in retraction["suppressed"]] == ["suppressed"]
    await engine.publish(
        "payments",
        tenant.build_payment("pay_review", "submitted", id="wrong"),  # the approval is uncertain again
        tenant.build_payment("pay_review", "failed", id="suppressed"),
        tenant.build_payment("pay_transfer", "created", id="wrong"),  # it no longer has a parent
    )
    await engine.publish("messages", tenant.build_message(id="wrong", key="invoice"))

    assert await wait_for_polled_events(tenant.key, "pay_review", 2) == [
        (1, "requires_attention"),
        (3, "failed"),
    ]
    assert await wait_for_polled_events(tenant.key, "pay_transfer", 1) == [(2, "created")]
    [message] = await Poller(tenant.key).wait_for_items(1)
    assert (message["type"], message["sequence"]) == ("invoice.paid", 2)
