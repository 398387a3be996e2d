"""Delivery of payment events: signing, retries, activation, expiry and history."""

import asyncio
import uuid
from collections import Counter
from email.utils import formatdate

from tests.support.outcomes import parse_unix_seconds
from tests.support.payment_webhooks import RETRY_LATER_RESPONSE, format_time_ago, is_signed_with
from tests.support.receiver import HANG
from tidings.core.clock import DAY_MS, HOUR_MS, SECOND_MS


async def test_each_attempt_is_signed_with_its_own_time_and_the_same_event_id(engine, tenant, create_webhook):
    webhook = await create_webhook((503, {"Retry-After": "1"}))
    await engine.publish("payments", tenant.build_payment(data={"memo": "Zoë"}))
    first, second = await webhook.mock_endpoint.wait_for_requests(2)
    assert first.id == second.id == first.json["id"] == str(uuid.UUID(first.id))
    assert (first.body, first.headers["Content-Type"]) == (second.body, "application/json")
    assert int(first.headers["X-Route-Timestamp"]) <= first.at
    assert int(first.at) + 1 <= int(second.headers["X-Route-Timestamp"]) <= second.at
    assert is_signed_with(webhook["secret"], first)
    assert is_signed_with(webhook["secret"], second)


async def test_any_2xx_acknowledges_and_every_other_status_is_retried(
    engine, tenant, create_webhook, receiver
):
    redirect_target = receiver.create_endpoint()
    redirects = [(status, {"Location": redirect_target.url}) for status in (301, 302, 307, 308)]
    responses = [200, 201, 204, 299, *redirects, 400, 401, 404, 410, 500]
    webhooks = await asyncio.gather(*(create_webhook(response) for response in responses))
    await engine.publish("payments", tenant.build_payment())
    for webhook, response in zip(webhooks, responses, strict=True):
        status = response[0] if response in redirects else response
        attempts = await webhook.list_attempts(await webhook.wait_for_delivery("delivered"))
        assert [attempt["status"] for attempt in attempts] == ([status] if status < 300 else [status, 200])
    assert redirect_target.requests == []


async def test_a_request_times_out_after_ten_seconds_and_blocks_no_later_event(
    engine, tenant, create_webhook
):
    webhook = await create_webhook(HANG)
    await engine.publish("payments", tenant.build_payment())
    await webhook.mock_endpoint.wait_for_requests()
    await engine.publish("payments", tenant.build_payment(type="preparing"))
    assert [request.json["version"] for request in await webhook.mock_endpoint.wait_for_requests(3)] == [
        1,
        2,
        1,
    ]
    _, slow = await tenant.wait_for_deliveries(webhook, "delivered", 2)
    timed_out, acknowledged = await webhook.list_attempts(slow)
    assert (timed_out["status"], acknowledged["status"]) == (None, 200)
    assert timed_out["durationMs"] > 9_900
    assert "Timed out" in timed_out["error"]


async def test_a_broken_connection_is_retried(engine, tenant, create_webhook):
    def disconnect(request):
        raise asyncio.CancelledError  # makes the server close the connection without a response

    webhook = await create_webhook(default_response=disconnect)
    await engine.publish("payments", tenant.build_payment())
    attempts = await webhook.list_attempts(await webhook.wait_for_delivery("dead"))
    assert [(attempt["status"], bool(attempt["error"])) for attempt in attempts] == [(None, True)] * 3


async def test_retry_after_extends_the_retry_delay_on_429_and_503_up_to_a_day(engine, tenant, create_webhook):
    def retry_in_two_hours(request):
        return 503, {"Retry-After": formatdate(request.at + 7200, usegmt=True)}

    responses_by_delay = {
        3600: RETRY_LATER_RESPONSE,
        7200: retry_in_two_hours,
        86400: (429, {"Retry-After": "999999"}),
    }
    ignored = [(500, {"Retry-After": "3600"}), (429, {"Retry-After": "soon"}), (503, {"Retry-After": "-5"})]
    webhooks = await asyncio.gather(
        *(create_webhook(response) for response in [*responses_by_delay.values(), *ignored])
    )
    await engine.publish("payments", tenant.build_payment())
    for webhook, delay_seconds in zip(webhooks, responses_by_delay, strict=False):
        delivery = await webhook.wait_for_delivery("pending", attempts=1)
        assert (
            -2
            < parse_unix_seconds(delivery["nextAttemptAt"])
            - webhook.mock_endpoint.requests[0].at
            - delay_seconds
            < 60
        )
    for webhook in webhooks[len(responses_by_delay) :]:
        assert (await webhook.wait_for_delivery("delivered"))["attempts"] == 2


async def test_nothing_of_a_response_but_its_status_is_kept(engine, tenant, create_webhook):
    webhook = await create_webhook((500, {"X-Debug": "stack-trace-of-the-receiver"}))
    await engine.publish("payments", tenant.build_payment())
    attempts = await webhook.list_attempts(await webhook.wait_for_delivery("delivered"))
    assert set(attempts[0]) == {"at", "trigger", "status", "error", "durationMs", "peer"}
    assert (attempts[0]["status"], attempts[0]["error"]) == (500, None)
    journal = b"".join(await engine.read_records("attempts"))
    assert webhook["id"].encode() in journal
    assert b"stack-trace" not in journal


async def test_only_a_request_in_flight_carries_the_secret_from_before_a_rotation(
    engine, tenant, create_webhook
):
    webhook = await create_webhook(default_response=HANG)
    await engine.publish("payments", *(tenant.build_payment(f"pay_{index}") for index in range(40)))
    in_flight, old_secret = await webhook.mock_endpoint.wait_for_requests(10), webhook["secret"]
    await webhook.rotate_secret()
    webhook.mock_endpoint.default_response = 200
    webhook.mock_endpoint.release()
    queued = (await webhook.mock_endpoint.wait_for_requests(40))[len(in_flight) :]
    assert queued
    assert all(is_signed_with(old_secret, request) for request in in_flight)
    assert all(is_signed_with(webhook["secret"], request) for request in queued)


async def test_a_test_event_is_marked_retried_and_sent_to_that_endpoint_alone(tenant, create_webhook):
    webhook, other = await asyncio.gather(create_webhook(500), create_webhook())
    accepted = await webhook.call("POST", "/test", {})
    _, request = await webhook.mock_endpoint.wait_for_requests(2)
    assert (accepted.status, accepted.json["eventId"]) == (202, request.id)
    assert (request.json["type"], request.json["version"]) == ("webhook.test", 1)
    assert (await webhook.wait_for_delivery("delivered"))["id"] == accepted.json["deliveryId"]
    assert await tenant.wait_for_deliveries(other) == []


async def test_an_origin_gets_nothing_until_approved_and_approval_replays_nothing(
    engine, tenant, create_webhook
):
    webhook = await create_webhook(own_origin=True)
    assert webhook["deliveryStatus"] == "awaiting-activation"
    assert (await webhook.call("POST", "/test", {})).status_and_code == (409, "WEBHOOK_NOT_ACTIVE")
    await engine.publish("payments", tenant.build_payment())
    skipped = await webhook.wait_for_delivery("skipped")
    assert (skipped["reason"], skipped["deliveryStatus"]) == ("awaiting_activation", "awaiting-activation")
    assert (await tenant.key.get("/v1/webhooks"))["deliveryEnabled"]  # since another origin is approved

    await engine.operator.post("/admin/v1/origins", {"origin": webhook.mock_endpoint.origin})
    await engine.publish("payments", tenant.build_payment(type="preparing"))
    assert (await webhook.wait_for_delivery("delivered"))["deliveryStatus"] == "ready"
    assert (await webhook.retry(skipped)).status_and_code == (409, "DELIVERY_NOT_RETRYABLE")
    assert [request.json["version"] for request in webhook.mock_endpoint.requests] == [2]


async def test_withdrawing_an_approval_stops_what_is_queued_and_what_comes_later(
    engine, tenant, create_webhook
):
    webhook, control_webhook = await asyncio.gather(
        create_webhook(default_response=HANG, own_origin=True), create_webhook()
    )
    await engine.operator.post("/admin/v1/origins", {"origin": webhook.mock_endpoint.origin})
    await engine.publish("payments", *(tenant.build_payment(f"pay_{index}") for index in range(30)))
    await webhook.mock_endpoint.wait_for_requests(10)
    await tenant.wait_for_deliveries(webhook, "pending", 30)
    await engine.operator.delete("/admin/v1/origins", origin=webhook.mock_endpoint.origin)
    webhook.mock_endpoint.default_response = 200
    webhook.mock_endpoint.release()
    await engine.publish("payments", tenant.build_payment("later"))
    await control_webhook.wait_for_stream("later", 1)
    await tenant.wait_for_deliveries(webhook, "delivered", 10)
    assert (await webhook.wait_for_delivery("skipped"))["subject"] == "later"
    assert len(webhook.mock_endpoint.requests) == 10

    await engine.operator.post("/admin/v1/origins", {"origin": webhook.mock_endpoint.origin})
    await tenant.wait_for_deliveries(webhook, "delivered", 30)


async def test_a_disabled_endpoint_is_not_contacted_and_enabling_replays_nothing(engine, tenant, webhook):
    await webhook.set_enabled(False)
    assert (webhook["enabled"], webhook["version"], webhook["deliveryStatus"]) == (False, 2, "disabled")
    assert (await webhook.call("POST", "/test", {})).status_and_code == (409, "WEBHOOK_NOT_ACTIVE")
    await engine.publish("payments", tenant.build_payment())
    skipped = await webhook.wait_for_delivery("skipped")
    assert (skipped["reason"], skipped["deliveryStatus"]) == ("endpoint_disabled", "disabled")
    await webhook.set_enabled(True)
    await engine.publish("payments", tenant.build_payment(type="preparing"))
    await webhook.wait_for_delivery("delivered")
    assert [request.json["version"] for request in webhook.mock_endpoint.requests] == [2]


async def test_an_event_from_before_the_endpoint_is_skipped_with_that_reason(engine, tenant, webhook):
    await engine.publish(
        "payments",
        tenant.build_payment("old", createdAt=format_time_ago(HOUR_MS)),
        tenant.build_payment("new"),
    )
    skipped = await webhook.wait_for_delivery("skipped")
    assert (skipped["subject"], skipped["reason"]) == ("old", "created_before_endpoint")
    assert (await webhook.wait_for_delivery("delivered"))["subject"] == "new"
    assert len(webhook.mock_endpoint.requests) == 1


async def test_a_delivery_that_was_pending_when_disabled_is_resent_only_by_a_manual_retry(
    engine, tenant, create_webhook
):
    webhook = await create_webhook(RETRY_LATER_RESPONSE)
    await engine.publish("payments", tenant.build_payment())
    pending = await webhook.wait_for_delivery("pending", attempts=1)
    assert (await webhook.retry(pending)).status_and_code == (409, "DELIVERY_NOT_RETRYABLE")
    await webhook.set_enabled(False)
    assert (await webhook.retry(pending)).status_and_code == (409, "WEBHOOK_NOT_ACTIVE")
    await webhook.set_enabled(True)
    disabled = await webhook.wait_for_delivery("disabled")
    assert len(webhook.mock_endpoint.requests) == 1
    assert (await webhook.retry(disabled)).status == 202
    assert (await webhook.wait_for_delivery("delivered"))["attempts"] == 2


async def test_retries_that_race_restart_a_dead_delivery_once_as_the_same_event(
    engine, tenant, create_webhook
):
    webhook = await create_webhook(500, 500, 500)
    await engine.publish("payments", tenant.build_payment())
    dead = await webhook.wait_for_delivery("dead")
    assert (dead["attempts"], dead["reason"]) == (3, "attempts_exhausted")
    await webhook.rotate_secret()
    responses = await asyncio.gather(*(webhook.retry(dead) for _ in range(8)))
    assert Counter(response.status_and_code for response in responses) == {
        (202, None): 1,
        (409, "DELIVERY_NOT_RETRYABLE"): 7,
    }
    delivered = await webhook.wait_for_delivery("delivered")
    assert [attempt["trigger"] for attempt in await webhook.list_attempts(delivered)] == [
        "event",
        "retry",
        "retry",
        "manual",
    ]
    first, _, _, last = webhook.mock_endpoint.requests
    assert (last.id, last.body) == (dead["eventId"], first.body)
    assert is_signed_with(webhook["secret"], last)
    assert (await webhook.retry(delivered)).status_and_code == (409, "DELIVERY_NOT_RETRYABLE")


async def test_a_retry_has_fresh_attempts_and_can_itself_be_retried(engine, tenant, create_webhook):
    webhook, other = await asyncio.gather(create_webhook(*[500] * 6), create_webhook())
    await engine.publish("payments", tenant.build_payment())
    dead = await webhook.wait_for_delivery("dead")
    assert (await other.retry(dead)).status == (await webhook.retry({"id": "no-such"})).status == 404
    await webhook.retry(dead)
    await webhook.mock_endpoint.wait_for_requests(6)
    assert (await webhook.retry(await webhook.wait_for_delivery("dead", attempts=6))).status == 202
    assert (await webhook.wait_for_delivery("delivered"))["attempts"] == 7


async def test_a_retry_needs_the_origin_to_be_approved_still(engine, tenant, create_webhook):
    webhook = await create_webhook(default_response=500, own_origin=True)
    await engine.operator.post("/admin/v1/origins", {"origin": webhook.mock_endpoint.origin})
    await engine.publish("payments", tenant.build_payment())
    dead = await webhook.wait_for_delivery("dead")
    await engine.operator.delete("/admin/v1/origins", origin=webhook.mock_endpoint.origin)
    assert (await webhook.retry(dead)).status_and_code == (409, "WEBHOOK_NOT_ACTIVE")


async def test_an_event_over_a_day_old_expires_unsent_and_its_version_sequence_continues(
    engine, tenant, webhook
):
    await webhook.backdate_creation()
    await engine.publish(
        "payments",
        tenant.build_payment(createdAt=format_time_ago(DAY_MS)),
        tenant.build_payment(type="preparing"),
    )
    expired = await webhook.wait_for_delivery("expired")
    assert expired["attempts"] == 0
    assert (await webhook.retry(expired)).status_and_code == (409, "DELIVERY_EXPIRED")
    await webhook.wait_for_delivery("delivered")
    assert [request.json["version"] for request in webhook.mock_endpoint.requests] == [2]


async def test_a_day_after_its_event_a_queued_delivery_expires_and_a_dead_one_stays_dead(
    engine, tenant, create_webhook
):
    queued, failing = await asyncio.gather(
        create_webhook(RETRY_LATER_RESPONSE), create_webhook(default_response=500)
    )
    await asyncio.gather(queued.backdate_creation(), failing.backdate_creation())
    await engine.publish("payments", tenant.build_payment(createdAt=format_time_ago(DAY_MS - 8 * SECOND_MS)))
    assert (await queued.wait_for_delivery("expired"))["attempts"] == 1
    assert (await failing.retry(await failing.wait_for_delivery("dead"))).status_and_code == (
        409,
        "DELIVERY_EXPIRED",
    )


async def test_deleting_an_endpoint_cancels_its_pending_deliveries_and_keeps_its_history(
    engine, tenant, create_webhook
):
    webhook = await create_webhook(RETRY_LATER_RESPONSE)
    await engine.publish("payments", tenant.build_payment())
    await webhook.wait_for_delivery("pending", attempts=1)
    await webhook.call("DELETE")
    assert (await webhook.wait_for_delivery("cancelled"))["reason"] == "endpoint_deleted"
    assert (await webhook.call("GET")).status == 404
