"""Requests to an audit webhook: retries, the failure count, and changes made while work is queued."""

import asyncio
import socket
import time

import pytest

from tests.support.audit_owners import AuditOwner, get_operations
from tests.support.outcomes import (
    get_attempts,
    has_valid_signature,
    parse_unix_seconds,
    wait_for_terminal_deliveries,
)
from tests.support.receiver import HANG
from tests.support.waiting import wait_until
from tidings.egress.client import SendResult
from tidings.kinds.audit.kind import AUDIT
from tidings.pipeline.sender.retry_policy import get_retry_decision
from tidings.storage import config_cache, endpoints

QUEUED_COUNT = 60  # several times the concurrency limit for an unresponsive receiver


@pytest.fixture
async def owner(engine):
    return await AuditOwner.create(engine)


async def wait_for_app_create_deliveries(engine, webhook, count):
    """Wait for `count` terminal `app.create` deliveries, ignoring those skipped for other operations."""

    async def get_deliveries_if_complete():
        deliveries = [
            delivery
            for delivery in await wait_for_terminal_deliveries(engine, webhook, count)
            if delivery["type"] == "app.create"
        ]
        return len(deliveries) >= count and deliveries

    return await wait_until(get_deliveries_if_complete)


async def test_only_408_429_and_5xx_are_retried_and_no_redirect_is_followed(engine, receiver, owner):
    attempt_counts = {200: 1, 204: 1, 299: 1, 301: 1, 307: 1, 400: 1, 401: 1, 404: 1, 410: 1}
    attempt_counts |= {408: 3, 429: 3, 500: 3, 503: 3}
    redirect_target = receiver.create_endpoint()
    mock_endpoint = receiver.create_endpoint(
        default_response=lambda request: (
            int(request.json["metadata"]["uid"]),
            {"Location": redirect_target.url},
        )
    )
    webhook = await owner.create_webhook(mock_endpoint)
    await engine.publish("audit", *(owner.build_record(uid=status) for status in attempt_counts))
    deliveries = await wait_for_app_create_deliveries(engine, webhook, len(attempt_counts))
    ids = [request.id for request in mock_endpoint.requests]
    assert {status: ids.count(f"msg_audit_{status}") for status in attempt_counts} == attempt_counts
    assert sorted(delivery["state"] for delivery in deliveries) == ["dead"] * 10 + ["delivered"] * 3
    assert len({(request.id, request.body) for request in mock_endpoint.requests}) == len(attempt_counts)
    assert not redirect_target.requests


def test_there_are_six_attempts_with_delays_that_double_from_ten_seconds():
    delays_ms = [
        get_retry_decision(AUDIT, "event", attempt_count, SendResult(status=500), 0, 0)[2]
        for attempt_count in range(1, 7)
    ]
    assert delays_ms == [10_000, 20_000, 40_000, 80_000, 160_000, None]


async def set_url_to_listener(engine, webhook, listener):
    """Store a URL that resolves to `listener` on loopback, bypassing the API's URL validation."""
    async with config_cache.config_transaction(engine.db) as tx:
        await endpoints.update_endpoint(
            tx, webhook["id"], url=f"https://localhost:{listener.getsockname()[1]}/"
        )


async def test_a_name_that_resolves_to_a_private_address_is_neither_dialed_nor_retried(
    engine, receiver, owner
):
    webhook = await owner.create_webhook(receiver.create_endpoint())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        await set_url_to_listener(engine, webhook, listener)
        await owner.publish("app.create")
        [delivery] = await wait_for_app_create_deliveries(engine, webhook, 1)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert (delivery["state"], delivery["attempts"]) == ("dead", 1)
    listed = await owner.wait_for_webhook(webhook, consecutiveFailures=1)
    assert listed["lastStatus"] is None
    assert "private or reserved" in listed["lastError"]


async def test_a_test_event_is_sent_once_and_only_while_the_webhook_is_enabled(engine, receiver, owner):
    mock_endpoint = receiver.create_endpoint(default_response=503)
    webhook = await owner.create_webhook(mock_endpoint)
    await owner.send_test_event(webhook)
    await owner.wait_for_webhook(webhook, consecutiveFailures=1, lastStatus=503)
    await wait_for_terminal_deliveries(engine, webhook, 1)
    [request] = mock_endpoint.requests
    assert request.id == f"msg_ping_{request.json['metadata']['uid']}"
    await owner.update_webhook(webhook, enabled=False)
    rejected = await owner.user.call("POST", owner.get_path(webhook, "test"), {})
    assert rejected.status_and_code == (409, "WEBHOOK_NOT_ACTIVE")


async def test_a_retried_delivery_counts_once_and_any_success_resets_the_count(engine, receiver, owner):
    mock_endpoint, started_at = receiver.create_endpoint(), time.time()
    webhook = await owner.create_webhook(mock_endpoint)
    assert (webhook["consecutiveFailures"], webhook["lastAttemptAt"]) == (0, None)
    for trigger_success in lambda: owner.send_test_event(webhook), lambda: owner.publish("app.create"):
        mock_endpoint.default_response, sent = 500, len(mock_endpoint.requests)
        await owner.publish("app.create", "app.create")
        await mock_endpoint.wait_for_requests(sent + 6)
        await owner.wait_for_webhook(webhook, consecutiveFailures=2, lastStatus=500)
        mock_endpoint.default_response = 204
        await trigger_success()
        listed = await owner.wait_for_webhook(webhook, consecutiveFailures=0, lastStatus=204, lastError=None)
        assert started_at < parse_unix_seconds(listed["lastAttemptAt"]) < time.time()


async def test_the_25th_failure_disables_the_webhook_without_an_audit_event_and_enabling_resets_the_count(
    engine, receiver, owner
):
    mock_endpoint = receiver.create_endpoint(default_response=401)
    webhook = await owner.create_webhook(mock_endpoint)
    await owner.publish(*["app.create"] * 24)
    assert (await owner.wait_for_webhook(webhook, consecutiveFailures=24))["enabled"]
    await owner.send_test_event(webhook)
    await owner.wait_for_webhook(webhook, enabled=False, autoDisabled=True, consecutiveFailures=25)
    await owner.publish("app.create", uid="while-off")

    reenabled = await owner.update_webhook(webhook, enabled=True)
    assert (reenabled["enabled"], reenabled["autoDisabled"], reenabled["consecutiveFailures"]) == (
        True,
        False,
        0,
    )
    await owner.publish("app.create", uid="after")
    await owner.wait_for_webhook(webhook, enabled=True, consecutiveFailures=1)
    await wait_for_app_create_deliveries(engine, webhook, 26)
    assert [request.id for request in mock_endpoint.requests[25:]] == ["msg_audit_after"]
    changes = [name for name in get_operations(await owner.wait_for_audit_log(28)) if name != "app.create"]
    assert changes == ["webhook_endpoint.create", "webhook_endpoint.update"]


async def test_a_late_record_of_an_event_from_while_the_webhook_was_disabled_is_not_sent(
    engine, receiver, owner
):
    mock_endpoint = receiver.create_endpoint()
    webhook = await owner.create_webhook(mock_endpoint)
    await owner.update_webhook(webhook, enabled=False)
    event_time_ms = time.time_ns() // 10**6 - 1
    await owner.update_webhook(webhook, enabled=True)
    await owner.publish("app.create", time=event_time_ms)
    [delivery] = await wait_for_app_create_deliveries(engine, webhook, 1)
    assert (delivery["state"], delivery["reason"], mock_endpoint.requests) == (
        "skipped",
        "while_disabled",
        [],
    )


async def create_webhook_with_queue(owner, mock_endpoint):
    webhook = await owner.create_webhook(mock_endpoint)
    await owner.publish(*["app.create"] * QUEUED_COUNT)
    await mock_endpoint.wait_for_requests()

    async def is_fan_out_complete():
        return (
            len((await owner.user.get("/v1/deliveries", endpointId=webhook["id"]))["items"]) == QUEUED_COUNT
        )

    await wait_until(is_fan_out_complete, interval=0.1)
    return webhook


def restore_receiver(mock_endpoint):
    mock_endpoint.default_response = 200
    mock_endpoint.release()


@pytest.mark.parametrize(
    ("change", "state"),
    [
        (lambda owner, webhook: owner.user.delete(owner.get_path(webhook)), "cancelled"),
        (lambda owner, webhook: owner.update_webhook(webhook, enabled=False), "disabled"),
        (lambda owner, webhook: owner.register(plan="free"), "skipped"),
    ],
    ids=["delete", "disable", "downgrade plan"],
)
async def test_no_queued_request_starts_after_a_change_that_stops_deliveries(
    engine, receiver, owner, change, state
):
    mock_endpoint = receiver.create_endpoint(default_response=HANG)
    webhook = await create_webhook_with_queue(owner, mock_endpoint)
    await change(owner, webhook)
    changed_at = time.time()
    restore_receiver(mock_endpoint)
    deliveries = await wait_for_app_create_deliveries(engine, webhook, QUEUED_COUNT)
    assert {delivery["state"] for delivery in deliveries} - {"delivered", "dead"} == {state}
    attempt_lists = await asyncio.gather(
        *(get_attempts(engine, delivery) for delivery in deliveries if delivery["attempts"])
    )
    assert (
        max(parse_unix_seconds(attempt["at"]) for attempt_list in attempt_lists for attempt in attempt_list)
        < changed_at
    )


async def test_queued_deliveries_go_to_the_new_url(engine, receiver, owner):
    old, new = receiver.create_endpoint(default_response=HANG), receiver.create_endpoint()
    webhook = await create_webhook_with_queue(owner, old)
    await owner.update_webhook(webhook, url=new.url)
    restore_receiver(old)
    assert {
        delivery["state"] for delivery in await wait_for_app_create_deliveries(engine, webhook, QUEUED_COUNT)
    } == {"delivered"}
    assert len({request.id for request in old.requests + new.requests}) == QUEUED_COUNT
    assert len(new.requests) > len(old.requests)


async def test_a_request_times_out_after_five_seconds_and_its_retry_has_only_the_new_secret(
    engine, receiver, owner
):
    mock_endpoint = receiver.create_endpoint(default_response=HANG)
    webhook = await owner.create_webhook(mock_endpoint)
    await owner.publish("app.create")
    await mock_endpoint.wait_for_requests()
    secrets = webhook["secret"], (await owner.user.post(owner.get_path(webhook, "rotate")))["secret"]
    mock_endpoint.default_response = 200
    [delivery] = await wait_for_app_create_deliveries(engine, webhook, 1)
    first, *_, retry = mock_endpoint.requests
    assert [has_valid_signature(secret, first) for secret in secrets] == [True, False]
    assert [has_valid_signature(secret, retry) for secret in secrets] == [False, True]
    assert retry.id == first.id
    assert int(retry.headers["webhook-timestamp"]) >= int(first.headers["webhook-timestamp"]) + 5
    timed_out = (await get_attempts(engine, delivery))[0]
    assert timed_out["status"] is None
    assert timed_out["durationMs"] >= 4990


async def test_extra_headers_are_sent_survive_rotation_and_are_replaced_as_a_whole(receiver, owner):
    mock_endpoint = receiver.create_endpoint()
    webhook = await owner.create_webhook(
        mock_endpoint, headers={"Authorization": "Splunk hush", "X-Index": "main"}
    )
    assert webhook["headerNames"] == ["Authorization", "X-Index"]
    await owner.user.post(owner.get_path(webhook, "rotate"))
    await owner.send_test_event(webhook)
    await mock_endpoint.wait_for_requests()
    await owner.update_webhook(webhook, headers={"X-Index": "audit"})
    await owner.publish("app.create")
    sent = [
        (request.headers.get("Authorization"), request.headers["X-Index"])
        for request in await mock_endpoint.wait_for_requests(2)
    ]
    assert sent == [("Splunk hush", "main"), (None, "audit")]
