"""Which data an erasure selects, and which ids it rejects."""

import asyncio
import json
from uuid import uuid4

import msgspec
import pytest

from tests.support.outcomes import find_tables_containing, has_event_containing
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until
from tidings.control.endpoints.importer.service import import_endpoints
from tidings.control.erasure.plan import Target
from tidings.control.erasure.service import erase_target
from tidings.control.history import catch_up
from tidings.core.errors import RequestError
from tidings.core.markers import Marker, hash_identifier
from tidings.core.signing import generate_secret
from tidings.kinds.audit.entries import build_audit_entry
from tidings.kinds.audit.record import Actor, Resource
from tidings.runtime import Runtime
from tidings.storage import config_cache, markers, outbox
from tidings.storage.pool import transaction


@pytest.fixture
def runtime(engine):
    return Runtime(engine.settings, engine.db, 4)


async def get_event_kinds(engine, tenant, subject):
    query = "select kind from events where owner = $1 and subject = $2 order by kind"
    return [row[0] for row in await engine.db.fetch(query, f"project:{tenant.project}", subject)]


async def wait_for_event(engine, text):
    await wait_until(lambda: has_event_containing(engine, text), interval=0.1)


async def test_an_unknown_id_is_reported_and_stores_no_marker(engine, runtime):
    tenant, typo = await engine.create_tenant(), make_unique_id("typo")
    query = "select count(*) from markers"
    marker_count = await engine.db.fetchval(query)

    result = await engine.run_cli("erase", "--project", typo, "--yes")
    assert (result.returncode, typo in result.stderr) == (1, True)
    for target in (
        Target(organization=typo),
        Target(actor=typo),
        Target(project=tenant.project, payment=typo),
        Target(project=tenant.project, key=typo),
    ):
        with pytest.raises(RequestError, match=f"No {target.scope} `{typo}`"):
            await erase_target(runtime, target, apply=True)
    assert await engine.db.fetchval(query) == marker_count


async def test_an_unregistered_project_is_known_by_a_record_that_was_just_published(engine, runtime):
    project = make_unique_id("prj")
    await engine.produce("messages", {"projectId": project, "type": "a", "data": {}})
    assert (await erase_target(runtime, Target(project=project))).events == 1


async def test_a_payment_that_may_be_unread_is_erased_while_the_sequencer_is_stopped(new_engine, monkeypatch):
    engine = await new_engine()
    runtime, target = Runtime(engine.settings, engine.db, 4), Target(project="prj", payment="pay")
    monkeypatch.setattr(catch_up, "CATCH_UP_TIMEOUT_SECONDS", 0)
    with pytest.raises(RequestError, match="No payment `pay`"):
        await erase_target(runtime, target)
    await engine.produce("payments", {"projectId": "prj", "paymentId": "pay", "type": "payment.created"})
    assert (await erase_target(runtime, target)).verified is False


async def test_a_payment_and_a_message_key_with_one_value_are_erased_separately(engine, runtime):
    tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    await engine.publish("payments", tenant.build_payment("1042"), other_tenant.build_payment("1042"))
    await engine.publish("messages", tenant.build_message(key="1042"), other_tenant.build_message(key="1042"))

    async def has_all_events():
        return [len(await get_event_kinds(engine, owner, "1042")) for owner in (tenant, other_tenant)] == [
            2,
            2,
        ]

    await wait_until(has_all_events)
    await asyncio.gather(
        erase_target(runtime, Target(project=tenant.project, payment="1042"), apply=True),
        engine.run_cli_json("erase", "--project", other_tenant.project, "--key", "1042", "--yes"),
    )
    assert await get_event_kinds(engine, tenant, "1042") == ["messages"]
    assert await get_event_kinds(engine, other_tenant, "1042") == ["payments"]
    with pytest.raises(RequestError, match="--key"):
        await erase_target(runtime, Target(project=tenant.project, payment="1042"), apply=True)


async def test_erasing_an_organization_again_deletes_late_records_of_its_erased_projects(engine, runtime):
    tenant, other_tenant = await engine.create_tenant(), await engine.create_tenant()
    erased_first, reused, late_text, kept_text = map(make_unique_id, ["prj", "prj", "late", "kept"])

    async def register_project(project, organization):
        await engine.operator.put(f"/admin/v1/projects/{project}", {"organizationId": organization})

    await asyncio.gather(*(register_project(id_, tenant.organization) for id_ in (erased_first, reused)))
    await erase_target(runtime, Target(project=erased_first), apply=True)
    # Earlier releases stored this marker when they erased one of the organization's projects.
    erased_earlier = make_unique_id("prj")
    owners, subjects = (
        [hash_identifier(f"organization:{tenant.organization}")],
        [hash_identifier(f"project:{erased_earlier}")],
    )
    stored = {"id": str(uuid4()), "kind": "erase", "issuedAt": 1, "until": 1}
    await markers.insert_marker(
        engine.db, msgspec.convert(stored | {"owners": owners, "subjects": subjects}, Marker)
    )
    await erase_target(runtime, Target(organization=tenant.organization), apply=True)
    await register_project(reused, other_tenant.organization)
    await engine.produce(
        "messages",
        tenant.build_message(data=late_text),
        tenant.build_message(data=late_text, projectId=erased_first),
        tenant.build_message(data=late_text, projectId=erased_earlier),
        tenant.build_message(data=kept_text, projectId=reused),
    )
    await wait_for_event(engine, kept_text)

    assert (await erase_target(runtime, Target(organization=tenant.organization), apply=True)).events == 3
    assert await find_tables_containing(engine, late_text) == set()
    assert "events" in await find_tables_containing(engine, kept_text)
    await engine.operator.get(f"/admin/v1/projects/{reused}")


async def test_audit_entries_about_a_moved_project_and_its_imported_endpoints_are_erased(
    engine, runtime, receiver, monkeypatch
):
    tenant, new_owner, other_tenant = [await engine.create_tenant() for _ in range(3)]
    imported_id, shared_id = make_unique_id("imported"), make_unique_id("shared")
    created = await tenant.create_message_endpoint(receiver.create_endpoint())
    endpoint = {
        "kind": "messages",
        "url": receiver.create_endpoint().url,
        "secret": generate_secret(),
        "enabled": True,
    }
    records = [
        json.dumps(endpoint | {"id": id_, "projectId": owner.project}).encode()
        for owner, id_ in [(tenant, imported_id), (tenant, shared_id), (other_tenant, shared_id)]
    ]
    await import_endpoints(runtime, list(enumerate(records)), apply=True)
    # Entries as earlier releases stored them, with no `project_id`.
    async with transaction(engine.db) as tx:
        resources = [Resource("webhook_endpoint", shared_id)]
        logs = [f"organization:{owner.organization}" for owner in (tenant, other_tenant)]
        await outbox.add_records(
            tx,
            [
                build_audit_entry(log, "operator.import", Actor.for_operator(), resources=resources)
                for log in logs
            ],
        )
    await engine.operator.put(
        f"/admin/v1/projects/{tenant.project}", {"organizationId": new_owner.organization}
    )

    async def get_log(owner):
        return (await owner.user.get(f"/v1/organizations/{owner.organization}/audit-log"))["items"]

    async def has_all_entries():
        return [len(await get_log(owner)) for owner in (tenant, other_tenant)] == [3, 2]

    await wait_until(has_all_entries)
    load_config = config_cache.load_config

    async def load_without_endpoints(*arguments):
        config = await load_config(*arguments)
        assert not config.endpoints
        return config

    monkeypatch.setattr(config_cache, "load_config", load_without_endpoints)
    assert (await erase_target(runtime, Target(project=tenant.project), apply=True)).endpoints == 3

    assert (await get_log(tenant), len(await get_log(other_tenant))) == ([], 2)
    for text in tenant.project, created["id"], imported_id:
        assert await find_tables_containing(engine, text) == set()
