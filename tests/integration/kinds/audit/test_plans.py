"""Which events reach which audit webhooks: plans, enterprises and the catalogue."""

from tests.support.audit_owners import (
    AuditOwner,
    create_enterprise_with_organization,
    create_owners,
    get_operations,
    get_received_operations,
)
from tests.support.outcomes import get_traced_outcome, has_valid_signature, wait_for_terminal_deliveries
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tests.unit.kinds.audit.test_ocsf import SCHEMA
from tidings.kinds.audit.catalogue import BUILT_IN_OPERATIONS

BUSINESS_OPERATIONS = """channel.create channel.delete patch.channel_update patch.create patch.notes_update
patch.promote patch.rollback patch.rollforward release.create release.delete release.update
release_platform.production_set"""


async def publish_and_get_outcome(owner, webhook, operation, **members):
    """Publish one record, and return the skip reason or the final state of its delivery to `webhook`."""
    await owner.publish(operation, uid=(uid := make_unique_id("uid")), **members)
    return await get_traced_outcome(owner.engine, webhook, uid)


async def test_business_has_twelve_operations_and_an_upgrade_adds_none_until_an_edit(engine, receiver):
    owner, mock_endpoint = await AuditOwner.create(engine, plan="business"), receiver.create_endpoint()
    rejected = await owner.user.call(
        "POST", owner.get_path(), {"url": mock_endpoint.url, "events": ["app.create"]}
    )
    assert rejected.status_and_code == (400, "EVENTS_NOT_AVAILABLE")
    webhook = await owner.create_webhook(mock_endpoint, "all")
    assert webhook["events"] == BUSINESS_OPERATIONS.split()
    await owner.publish(*BUSINESS_OPERATIONS.split())
    await mock_endpoint.wait_for_requests(12)
    assert await publish_and_get_outcome(owner, webhook, "app.create") == "not_on_plan"
    assert get_received_operations(mock_endpoint) == BUSINESS_OPERATIONS.split()

    await owner.register(plan="enterprise")
    assert await publish_and_get_outcome(owner, webhook, "app.create") == "not_subscribed"
    assert get_received_operations(mock_endpoint) == BUSINESS_OPERATIONS.split()
    await owner.update_webhook(webhook, events="all")
    assert await publish_and_get_outcome(owner, webhook, "app.create") == "delivered"


async def test_after_a_move_to_business_a_webhook_with_other_events_gets_nothing_until_edited(
    engine, receiver
):
    owner, mock_endpoint = await AuditOwner.create(engine), receiver.create_endpoint()
    webhook = await owner.create_webhook(mock_endpoint, ["release.create", "app.create"])
    assert not webhook["eventsOffPlan"]
    await owner.register(plan="business")
    assert (await owner.wait_for_webhook(webhook))["eventsOffPlan"]
    assert await publish_and_get_outcome(owner, webhook, "release.create") == "events_off_plan"
    assert not mock_endpoint.requests
    assert not (await owner.update_webhook(webhook, events=["release.create"]))["eventsOffPlan"]
    assert await publish_and_get_outcome(owner, webhook, "release.create") == "delivered"


async def test_without_a_plan_a_webhook_gets_nothing_and_can_only_be_disabled_or_deleted(engine, receiver):
    owner, mock_endpoint = await AuditOwner.create(engine), receiver.create_endpoint()
    webhook = await owner.create_webhook(mock_endpoint, ["release.create"])
    for plan in "pro", "free":
        await owner.register(plan=plan)
        assert await publish_and_get_outcome(owner, webhook, "release.create") == "plan_without_webhooks"
        created = await owner.user.call("POST", owner.get_path(), {"url": mock_endpoint.url, "events": "all"})
        assert created.status_and_code == (403, "PLAN_REQUIRED")
    test_response = await owner.user.call("POST", owner.get_path(webhook, "test"), {})
    assert test_response.status_and_code == (409, "WEBHOOK_NOT_ACTIVE")
    await owner.update_webhook(webhook, enabled=False)
    assert not (await owner.wait_for_webhook(webhook))["enabled"]
    enable_response = await owner.user.call("PATCH", owner.get_path(webhook), {"enabled": True})
    assert enable_response.status_and_code == (403, "PLAN_REQUIRED")
    await owner.user.delete(owner.get_path(webhook))
    assert (await owner.user.get(owner.get_path()))["endpoints"] == []
    assert not mock_endpoint.requests


async def test_all_events_means_those_in_the_catalogue_when_the_webhook_was_saved(engine, receiver):
    owner, name = await AuditOwner.create(engine), make_unique_id("widget") + ".create"
    webhook = await owner.create_webhook(mock_endpoint := receiver.create_endpoint(), "all")
    assert await publish_and_get_outcome(owner, webhook, name) == "unknown_operation"
    await engine.operator.put(f"/admin/v1/audit-operations/{name}", {"activityId": 1})
    assert await publish_and_get_outcome(owner, webhook, name) == "not_subscribed"
    assert name not in get_received_operations(mock_endpoint)
    await owner.update_webhook(webhook, events="all")
    assert await publish_and_get_outcome(owner, webhook, name) == "delivered"
    assert [event["activity_id"] for event in await owner.wait_for_audit_log(3, operation=name)] == [1, 1, 99]


async def test_changes_that_a_schedule_fired_are_logged_and_never_sent(engine, receiver):
    owner, mock_endpoint = await AuditOwner.create(engine), receiver.create_endpoint()
    scheduled_operations = [
        "patch.channel_update",
        "patch.promote",
        "patch.rollforward",
        "patch_approval.cancel",
    ]
    webhook = await owner.create_webhook(mock_endpoint, scheduled_operations)
    await owner.publish(*scheduled_operations, scheduled=True)
    await owner.publish("patch.rollout_update", *scheduled_operations)
    deliveries = await wait_for_terminal_deliveries(engine, webhook, 9)
    skipped_operations = sorted(
        delivery["type"] for delivery in deliveries if delivery["reason"] == "scheduled_change"
    )
    assert skipped_operations == sorted([*scheduled_operations, "patch.rollout_update"])
    assert get_received_operations(mock_endpoint) == scheduled_operations
    assert len(await owner.wait_for_audit_log(10)) == 10


async def test_an_enterprise_receives_its_own_access_and_app_events_but_no_release_events(engine, receiver):
    enterprise, organization = await create_enterprise_with_organization(engine, plan="pro")
    outsider, mock_endpoint = await AuditOwner.create(engine), receiver.create_endpoint()
    shared = ["app.rename", "freeze_window.create", "org_member.add", "service_account_key.create"]
    expected = sorted([*shared, "enterprise_domain.add"])
    releases = {"url": mock_endpoint.url, "events": ["release.create"]}
    rejected = await enterprise.user.call("POST", enterprise.get_path(), releases)
    assert rejected.status_and_code == (400, "EVENTS_NOT_AVAILABLE")
    webhook = await enterprise.create_webhook(mock_endpoint, expected)

    await outsider.publish(*shared)
    await organization.publish("release.create", "patch.promote", "channel.create", *shared)
    await enterprise.publish("enterprise_domain.add")
    await outsider.wait_for_audit_log(4)
    await organization.wait_for_audit_log(7)
    assert len(await wait_for_terminal_deliveries(engine, webhook, 5)) == 5
    assert get_received_operations(mock_endpoint) == expected
    assert get_operations(await enterprise.wait_for_audit_log(6)) == [*expected, "webhook_endpoint.create"]


async def test_every_operation_and_both_test_events_arrive_valid_and_signed(engine, receiver):
    sent_operations = set()
    for owner in await create_enterprise_with_organization(engine):
        mock_endpoint = receiver.create_endpoint()
        webhook = await owner.create_webhook(mock_endpoint, "all")
        names = [name for name in webhook["events"] if name in BUILT_IN_OPERATIONS]
        actor = {"uid": 7, "name": "Kim", "email": "kim@example.com"}
        await owner.publish(*names, actor=actor, ip="2001:DB8::0:1", resources=[{"type": "app", "uid": 41}])
        await owner.send_test_event(webhook)
        await wait_until(
            lambda mock_endpoint=mock_endpoint, names=names: (
                {*get_received_operations(mock_endpoint)} >= {*names, "webhook.test"}
            )
        )
        for request in mock_endpoint.requests:
            assert has_valid_signature(webhook["secret"], request)
            SCHEMA.validate(request.json)
        sent_operations.update(get_received_operations(mock_endpoint))
    assert BUILT_IN_OPERATIONS.keys() - sent_operations == {"patch.rollout_update"}


async def test_a_repeated_uid_is_dropped_for_its_owner_only_on_whatever_partition(engine, receiver):
    two_owners = await create_owners(engine, 2)
    mock_endpoints = receiver.create_endpoint(), receiver.create_endpoint()
    for owner, mock_endpoint in zip(two_owners, mock_endpoints, strict=True):
        webhook = await owner.create_webhook(mock_endpoint)
        for partition in range(3):
            records = (
                owner.build_record(uid=8812),
                owner.build_record(uid="8812"),
                owner.build_record(uid=f"then-{partition}"),
            )
            await engine.produce("audit", *records, partition=partition)
        await mock_endpoint.wait_for_requests(3, lambda request: "then" in request.id)
        await wait_for_terminal_deliveries(engine, webhook, 4)
        assert [request.id for request in mock_endpoint.requests].count("msg_audit_8812") == 1
