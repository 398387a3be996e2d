"""Authorization, validation and audit logging of changes to audit webhooks."""

import asyncio
import json
from collections import Counter

import pytest

from tests.support.audit_owners import (
    OWNER_TYPES,
    AuditOwner,
    create_enterprise_with_organization,
    create_owners,
    get_operations,
)
from tests.support.outcomes import get_traced_outcome
from tests.support.tenants import make_unique_id
from tidings.core.errors import RequestError
from tidings.egress.url_policy import check_url
from tidings.kinds.audit.kind import AUDIT


@pytest.mark.parametrize("owner_type", OWNER_TYPES)
async def test_twelve_concurrent_creates_leave_five_webhooks_and_a_delete_frees_a_slot(
    engine, receiver, owner_type
):
    owner, mock_endpoint = await AuditOwner.create(engine, owner_type), receiver.create_endpoint()
    body = {"url": mock_endpoint.url, "events": ["app.create"]}
    responses = await asyncio.gather(*(owner.user.call("POST", owner.get_path(), body) for _ in range(12)))
    assert Counter(response.status_and_code for response in responses) == {
        (201, None): 5,
        (409, "WEBHOOK_LIMIT"): 7,
    }
    saved = (await owner.user.get(owner.get_path()))["endpoints"]
    assert len(saved) == 5
    await owner.user.delete(owner.get_path(saved[0]))
    assert (await owner.user.call("POST", owner.get_path(), body)).status == 201


async def get_management_statuses(api, owner, webhook):
    """Return the distinct statuses with which `api` is answered on every route that manages `webhook`."""
    calls = [
        ("GET", owner.get_path()),
        ("GET", owner.get_path(webhook)),
        ("POST", owner.get_path(), {"url": webhook["url"], "events": "all"}),
        ("PATCH", owner.get_path(webhook), {"enabled": False}),
        ("POST", owner.get_path(webhook, "rotate"), {}),
        ("POST", owner.get_path(webhook, "test"), {}),
        ("DELETE", owner.get_path(webhook)),
    ]
    return {(await api.call(*call)).status for call in calls}


@pytest.mark.parametrize("owner_type", OWNER_TYPES)
async def test_only_admins_and_owners_manage_webhooks_and_a_role_change_applies_immediately(
    engine, receiver, owner_type
):
    owner = await AuditOwner.create(engine, owner_type)
    await owner.assign_role(owner.user_id, "admin")
    webhook = await owner.create_webhook(receiver.create_endpoint())
    for role in "developer", "viewer", "auditor":
        await owner.assign_role(owner.user_id, role)
        assert await get_management_statuses(owner.user, owner, webhook) == {403}
    await engine.operator.delete(f"/admin{owner.base_path}/members/{owner.user_id}")
    assert await get_management_statuses(owner.user, owner, webhook) == {404}


async def test_a_role_in_an_enterprise_or_its_organization_grants_nothing_in_the_other(engine, receiver):
    enterprise, organization = await create_enterprise_with_organization(engine)
    for owner, other in (enterprise, organization), (organization, enterprise):
        webhook = await owner.create_webhook(receiver.create_endpoint())
        assert await get_management_statuses(other.user, owner, webhook) == {404}
        assert (await other.user.call("DELETE", other.get_path(webhook))).status == 404
        assert (await other.user.call("GET", f"{owner.base_path}/audit-log")).status == 404


async def test_an_api_key_neither_manages_webhooks_nor_publishes_audit_records(engine, receiver):
    tenant = await engine.create_tenant()
    owner = AuditOwner(engine, "organization", tenant.organization, tenant.user_id, tenant.user)
    assert await get_management_statuses(
        tenant.key, owner, await owner.create_webhook(receiver.create_endpoint())
    ) == {404}
    assert (await tenant.key.call("POST", "/v1/publish/audit", tenant.build_audit_record())).status == 403


async def test_an_invalid_url_header_or_event_list_is_rejected_and_changes_nothing(engine, receiver):
    owner, mock_endpoint = await AuditOwner.create(engine), receiver.create_endpoint()
    webhook = await owner.create_webhook(mock_endpoint)
    for members, code in [
        ({"url": mock_endpoint.url.replace("https", "http")}, "INVALID_URL"),
        ({"url": mock_endpoint.url.replace("localhost", "127.0.0.1")}, "INVALID_URL"),
        ({"url": mock_endpoint.url.replace("localhost", "siem.localhost")}, "INVALID_URL"),
        ({"events": []}, "INVALID_EVENTS"),
        ({"events": ["no.such_thing"]}, "INVALID_EVENTS"),
        ({"events": ["patch.rollout_update"]}, "EVENTS_NOT_AVAILABLE"),
        ({"headers": {"Webhook-Signature": "v1,x"}}, "INVALID_HEADER"),
    ]:
        create_body = {"url": mock_endpoint.url, "events": ["app.create"]} | members
        assert (await owner.user.call("POST", owner.get_path(), create_body)).status_and_code == (400, code)
        assert (await owner.user.call("PATCH", owner.get_path(webhook), members)).status_and_code == (
            400,
            code,
        )
    del webhook["secret"]
    assert (await owner.user.get(owner.get_path()))["endpoints"] == [webhook]


@pytest.mark.parametrize("host", ["siem.acme.com:8443", "localhost", "siem.local", "203.0.113.9"])
def test_a_url_needs_a_public_name_and_port_443(host):
    with pytest.raises(RequestError):
        check_url(f"https://{host}/", any_port=AUDIT.allows_any_port, exempt=())


async def test_the_description_and_the_events_can_be_edited(engine, receiver):
    owner = await AuditOwner.create(engine)
    webhook = await owner.create_webhook(mock_endpoint := receiver.create_endpoint(), description="SIEM")
    assert (await owner.update_webhook(webhook, events=["app.delete"]))["description"] == "SIEM"
    await owner.update_webhook(webhook, description="Chat")
    listed = await owner.wait_for_webhook(webhook)
    assert (listed["description"], listed["events"]) == ("Chat", ["app.delete"])
    for operation, expected in ("app.create", "not_subscribed"), ("app.delete", "delivered"):
        await owner.publish(operation, uid=(uid := make_unique_id("uid")))
        assert await get_traced_outcome(engine, webhook, uid) == expected
    assert [request.json["api"]["operation"] for request in mock_endpoint.requests] == ["app.delete"]


async def test_saved_headers_do_not_follow_a_webhook_to_another_origin(engine, receiver):
    owner, other_origin = await AuditOwner.create(engine), receiver.create_endpoint(own_origin=True)
    webhook = await owner.create_webhook(receiver.create_endpoint(), headers={"Authorization": "Splunk hush"})
    assert (await owner.update_webhook(webhook, url=receiver.create_endpoint().url))["headerNames"] == [
        "Authorization"
    ]
    rejected = await owner.user.call("PATCH", owner.get_path(webhook), {"url": other_origin.url})
    assert rejected.status_and_code == (400, "HEADERS_REQUIRED")
    moved = await owner.update_webhook(webhook, url=other_origin.url, headers={})
    assert (moved["url"], moved["headerNames"]) == (other_origin.url, [])


async def test_the_log_names_only_what_an_edit_changed(engine, receiver):
    owner = await AuditOwner.create(engine)
    webhook = await owner.create_webhook(receiver.create_endpoint())
    await owner.update_webhook(webhook, url=webhook["url"], events=webhook["events"], enabled=False)
    [update] = await owner.wait_for_audit_log(1, operation="webhook_endpoint.update")
    assert update["unmapped"]["changed"] == ["enabled"]


@pytest.mark.parametrize("owner_type", OWNER_TYPES)
async def test_each_change_is_logged_and_sent_without_its_secrets(engine, receiver, owner_type):
    owner, subscriber, mock_endpoint = (
        await AuditOwner.create(engine, owner_type),
        receiver.create_endpoint(),
        receiver.create_endpoint(),
    )
    await owner.create_webhook(subscriber, "all")
    webhook = await owner.create_webhook(mock_endpoint, headers={"Authorization": "Splunk hush"})
    await owner.update_webhook(webhook, enabled=False)
    await owner.update_webhook(webhook, enabled=True)
    rotated = await owner.user.post(owner.get_path(webhook, "rotate"))
    listing = json.dumps(await owner.user.get(owner.get_path()))
    await owner.user.delete(owner.get_path(webhook))

    def is_about_webhook(event):
        return event["resources"] == [{"type": "webhook_endpoint", "uid": webhook["id"]}]

    sent_events = [
        request.json
        for request in await subscriber.wait_for_requests(5, lambda request: is_about_webhook(request.json))
    ]
    sent_events.sort(key=lambda event: event["time"])
    assert [(event["api"]["operation"], event["unmapped"]["enabled"]) for event in sent_events] == [
        ("webhook_endpoint.create", True),
        ("webhook_endpoint.update", False),
        ("webhook_endpoint.update", True),
        ("webhook_endpoint.secret_rotate", True),
        ("webhook_endpoint.delete", False),
    ]
    assert {event["actor"]["user"]["uid"] for event in sent_events} == {owner.user_id}
    assert (
        sorted(filter(is_about_webhook, await owner.wait_for_audit_log(6)), key=lambda event: event["time"])
        == sent_events
    )
    for secret in webhook["secret"], rotated["secret"], "hush":
        assert secret not in listing + json.dumps(sent_events) + engine.read_log()
    assert mock_endpoint.url not in json.dumps(sent_events)


async def test_the_log_is_paged_newest_first_and_holds_only_its_owners_events(engine):
    owner, other = await create_owners(engine, 2)
    await other.publish("app.create")
    names = ["app.create", "patch.rollout_update", "no.such_thing", "app.create", "app.delete"]
    for count, name in enumerate(names, 1):
        await owner.publish(name)
        await owner.wait_for_audit_log(count)
    first_page = await owner.user.get(f"{owner.base_path}/audit-log", limit=3)
    second_page = await owner.user.get(
        f"{owner.base_path}/audit-log", limit=3, cursor=first_page["nextCursor"]
    )
    assert [event["api"]["operation"] for event in first_page["items"] + second_page["items"]] == names[::-1]
    assert second_page["nextCursor"] is None
    assert get_operations(await owner.wait_for_audit_log(2, operation="app.create")) == ["app.create"] * 2
    assert (await owner.user.get(f"{owner.base_path}/audit-log", since="2999-01-01T00:00:00Z"))["items"] == []


@pytest.mark.parametrize(("role", "status"), [("auditor", 200), ("developer", 403)])
async def test_an_auditor_reads_the_log_and_a_developer_does_not(engine, role, status):
    owner, user_id = await AuditOwner.create(engine), make_unique_id("usr")
    await owner.assign_role(user_id, role)
    assert (
        await (await engine.sign_in(user_id)).call("GET", f"{owner.base_path}/audit-log")
    ).status == status
