"""A database restore revives nothing that was revoked, deleted, disabled, paused or rotated away."""

import asyncio
import json
from uuid import uuid4

import pytest
from standardwebhooks import Webhook
from standardwebhooks.webhooks import WebhookVerificationError

from tests.support.backups import Backup
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.core.markers import hash_identifier

NAMES = ("unchanged", "deleted", "disabled", "reenabled", "paused", "operator_paused", "rotated", "moved")
STOPPED_NAMES = NAMES[1:]


async def wait_for_empty_outbox(engine):
    async def is_empty():
        return not await engine.db.fetch("select from outbox")

    await wait_until(is_empty)


def get_types(mock_endpoint):
    return {request.json["type"] for request in mock_endpoint.requests}


async def test_a_restore_with_no_manual_step_revives_nothing(new_engine, receiver, tmp_path):
    engine = await new_engine(partitions=1)
    await engine.start()
    tenant, operator = await engine.create_tenant(), engine.operator
    mocks = {name: receiver.create_endpoint() for name in (*NAMES, "new_url")}
    headers = {"X-Token": "header-secret"}
    created = await asyncio.gather(
        *(tenant.create_message_endpoint(mocks[name], headers=headers) for name in NAMES)
    )
    endpoints = dict(zip(NAMES, created, strict=True))
    paths = {name: f"/v1/endpoints/{endpoint['id']}" for name, endpoint in endpoints.items()}
    members_path = f"/admin/v1/organizations/{tenant.organization}/members"
    revoked_key, removed_user, demoted_user, *_ = await asyncio.gather(
        tenant.create_api_key(),
        engine.sign_in("usr_removed"),
        engine.sign_in("usr_demoted"),
        *(
            operator.put(f"{members_path}/{user}", {"role": "admin"})
            for user in ("usr_removed", "usr_demoted")
        ),
    )
    backup = await Backup.create(engine, tmp_path / "dump")

    await asyncio.gather(
        tenant.key.delete(paths["deleted"]),
        tenant.key.patch(paths["disabled"], {"enabled": False}),
        tenant.key.patch(paths["reenabled"], {"enabled": False}),
        tenant.key.post(f"{paths['paused']}/pause"),
        engine.run_cli_json("pause", "--endpoint", endpoints["operator_paused"]["id"]),
        tenant.key.post(f"{paths['rotated']}/rotate", {"overlapSeconds": 0}),
        tenant.key.patch(paths["moved"], {"url": mocks["new_url"].url}),
        operator.delete(f"/admin/v1/keys/{revoked_key.id}"),
        operator.delete(f"{members_path}/usr_removed"),
        operator.put(f"{members_path}/usr_demoted", {"role": "member"}),
        operator.delete("/admin/v1/origins", origin=receiver.origin),
    )
    await engine.publish("messages", tenant.build_message("while.disabled"))
    await asyncio.gather(*(mocks[name].wait_for_requests() for name in ("unchanged", "rotated", "new_url")))
    await tenant.key.patch(paths["reenabled"], {"enabled": True})
    await wait_for_empty_outbox(engine)
    await engine.stop()
    for mock_endpoint in mocks.values():
        mock_endpoint.requests.clear()

    await backup.restore()
    await engine.start()
    await engine.publish("messages", tenant.build_message("after.restore"))
    for name in "unchanged", "reenabled":
        await mocks[name].wait_for_requests(where=lambda request: request.json["type"] == "after.restore")

    async def are_others_waiting():
        page = await tenant.key.get("/v1/deliveries", type="after.restore", state="pending")
        names = "paused", "operator_paused", "rotated", "moved"
        return {item["endpointId"] for item in page["items"]} == {endpoints[name]["id"] for name in names}

    await wait_until(are_others_waiting)

    assert (await revoked_key.call("GET", "/v1/endpoints")).status == 401
    for user in removed_user, demoted_user:
        assert (await user.call("GET", "/v1/endpoints", projectId=tenant.project)).status == 404
    assert (await operator.get("/admin/v1/origins"))["items"] == []
    assert (await tenant.key.call("GET", paths["deleted"])).status == 404
    held = (await engine.run_cli_json("migrate"))["heldEndpoints"]
    assert {item["id"]: item["lostCredentials"] for item in held} == {
        endpoints["rotated"]["id"]: ["secret"],
        endpoints["moved"]["id"]: ["url"],
    }
    checks = {check["name"]: check for check in (await engine.run_cli_json("doctor"))["checks"]}
    assert "(1 more found.)" in checks["held endpoints"]["detail"]
    assert {name: get_types(mocks[name]) for name in STOPPED_NAMES if mocks[name].requests} == {
        "reenabled": {"after.restore"}
    }

    # Setting what was lost releases the waiting deliveries.
    new_secret = (await tenant.key.post(f"{paths['rotated']}/rotate"))["secret"]
    move = {"url": mocks["new_url"].url}
    assert (await tenant.key.call("PATCH", paths["moved"], move)).status_and_code == (400, "HEADERS_REQUIRED")
    assert (await tenant.key.patch(paths["moved"], move | {"headers": {}}))["lostCredentials"] == []
    await mocks["new_url"].wait_for_requests(where=lambda request: request.json["type"] == "after.restore")
    request, *_ = await mocks["rotated"].wait_for_requests()
    Webhook(new_secret).verify(request.body, dict(request.headers))
    with pytest.raises(WebhookVerificationError):
        Webhook(endpoints["rotated"]["secret"]).verify(request.body, dict(request.headers))

    await wait_for_empty_outbox(engine)
    log = b"".join(await engine.read_records("configuration")).decode()
    assert endpoints["moved"]["id"] in log
    for private_text in new_secret, "header-secret", mocks["new_url"].url, "usr_removed":
        assert private_text not in log


async def test_a_process_restarts_when_its_database_loses_changes(new_engine):
    engine = await new_engine(partitions=1)
    await engine.db.execute("update installation set revision = revision + 10")
    await engine.start("api")
    await engine.db.execute("update installation set revision = revision - 5")
    await wait_until(lambda: "The database has lost changes" in engine.read_log())


async def test_a_recovered_erasure_removes_a_recovered_pause_and_a_job_author(new_engine, tmp_path):
    engine = await new_engine(partitions=1)
    await engine.db.execute(
        """insert into members values ('organization:org_1', 'usr_erased', 'owner');
        insert into replay_jobs (id, plan, state, created_at, due_at, cursor, author_type, author_name)
        values (gen_random_uuid(), '{}', 'done', 0, 0, gen_random_uuid(), 'user', 'usr_erased')"""
    )
    backup = await Backup.create(engine, tmp_path / "dump")
    await engine.db.execute("insert into pauses (scope) values ('project:prj_erased'); delete from members")
    await engine.produce(
        "configuration", *[row[0] for row in await engine.db.fetch("select value from outbox")]
    )
    erasures = {"owners": [hash_identifier("project:prj_erased")]}, {"actor": hash_identifier("usr_erased")}
    marker = {"kind": "erase", "issuedAt": clock.get_time_ms(), "until": clock.get_time_ms()}
    await engine.produce("markers", *[marker | {"id": str(uuid4())} | members for members in erasures])

    await backup.restore()
    await engine.run_migrations()
    assert await engine.db.fetch("select scope from pauses") == []
    assert await engine.db.fetch("select from replay_jobs where author_name = 'usr_erased'") == []

    await engine.run_migrations()  # recovers nothing more
    records = await engine.db.fetch("select value from outbox where topic = 'audit' order by id")
    assert [(entry["operation"], entry["details"]) for entry in (json.loads(row[0]) for row in records)] == [
        ("operator.restore_recovery", {"configuration_changes": 2}),  # the pause and the member
        ("operator.restore_recovery", {"markers": 2}),
    ]
