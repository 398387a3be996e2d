"""Guarantees that hold on every route: auditing, `Idempotency-Key` and the rate limit.

Each test walks the route table, so a new route fails here until it has a call and keeps the guarantee.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest
from aiohttp.test_utils import TestServer

from tests.support.operations_log import create_operator_key, get_target_ids, wait_for_log_entries
from tests.support.portal import create_portal, create_service_key
from tests.support.route_calls import build_route_calls, create_enterprise_tenant, send_call
from tests.support.source_topics import SourceTopic
from tests.support.tenants import make_idempotency_header, make_unique_id
from tidings.admission.controller import AdmissionController
from tidings.admission.rate_limit import RateLimitedError, RateLimiter
from tidings.api.role import ROUTES, create_application
from tidings.api.router import Services
from tidings.core import clock
from tidings.kafka.publisher import Publisher
from tidings.runtime import Runtime
from tidings.storage.config_cache import ConfigCache

# Publishing is neither audited nor rate-limited, and derives record ids from the key instead of storing it.
# A preview changes nothing.
CHANGE_ROUTES = {
    f"{route.method} {route.path}": route
    for route in ROUTES
    if route.method != "GET"
    and not route.path.startswith("/v1/publish/")
    and not route.path.endswith("/preview")
}


def test_only_state_transitions_and_previews_ignore_the_idempotency_key():
    last_segments = {
        route.path.rpartition("/")[2]
        for route in ROUTES
        if route.method == "POST" and not route.accepts_idempotency_key
    }
    assert last_segments == {"pause", "resume", "cancel", "preview"}


async def send_with_repeat(engine, route, send):
    """Call `send(headers)`, and return its response. On a creating route, also check a repeat of the call."""
    headers, request_line = make_idempotency_header(), f"{route.method} {route.path}"
    first = await send(headers)
    assert first.status < 300, (request_line, first.body)
    if route.accepts_idempotency_key:
        query = "select from idempotency_keys where key = $1"
        assert await engine.db.fetch(query, headers["Idempotency-Key"]), request_line
        repeat = await send(headers)
        if first.json.keys() & {"secret", "key", "token"}:
            assert repeat.status_and_code == (409, "SECRET_ALREADY_ISSUED"), request_line
        else:
            assert (repeat.status, repeat.json) == (first.status, first.json), request_line
    return first


async def test_every_change_is_idempotent_and_is_logged_once_with_its_actor_and_target(engine, receiver):
    prefix = make_unique_id("key")
    (tenant, enterprise), *keys = await asyncio.gather(
        create_enterprise_tenant(engine),
        *(create_operator_key(engine, f"{prefix} {request_line}") for request_line in CHANGE_ROUTES),
    )
    clients, expected_targets = dict(zip(CHANGE_ROUTES, keys, strict=True)), {}

    async def call_admin(request_line, target, body=None, query=None, **ids):
        route, api = CHANGE_ROUTES[request_line], clients[request_line]
        path, expected_targets[request_line] = route.path.format(**ids), target
        response = await send_with_repeat(
            engine, route, lambda headers: api.call(route.method, path, body, headers=headers, **query or {})
        )
        return response.json

    async def call_tenant_routes():
        for request_line, call in (await build_route_calls(tenant, enterprise, receiver)).items():
            if route := CHANGE_ROUTES.get(request_line):
                expected_targets[request_line] = call.ids.get("owner", tenant.project)
                await send_with_repeat(
                    engine,
                    route,
                    lambda headers, line=request_line, call=call: send_call(
                        clients[line], line, call, tenant.project, headers
                    ),
                )

    organization, project, user, name = map(make_unique_id, ("org", "prj", "usr", "name"))
    origin = {"origin": f"https://{name.replace('_', '-')}.your-app-domain.com"}

    async def call_member_routes(collection, owner):
        path = f"/admin/v1/{collection}/{{id}}/members/{{user}}"
        await call_admin(f"PUT {path}", user, {"role": "admin"}, id=owner, user=user)
        await call_admin(f"DELETE {path}", owner, id=owner, user=user)

    async def call_installation_routes():
        await call_admin("PUT /admin/v1/enterprises/{id}", name, {"name": "New"}, id=name)
        await call_member_routes("enterprises", name)
        await call_admin("PUT /admin/v1/audit-operations/{name}", name, {}, name=name)
        await call_admin("PUT /admin/v1/event-types/{name}", name, {"description": "New"}, name=name)
        await call_admin("DELETE /admin/v1/event-types/{name}", name, name=name)
        await call_admin("POST /admin/v1/origins", origin["origin"], origin)
        await call_admin("DELETE /admin/v1/origins", origin["origin"], query=origin)
        await call_admin("POST /admin/v1/sign-ins", user, {"userId": user})
        await call_admin("POST /admin/v1/operator-sign-ins", None, {})

    async def call_project_routes():
        fields = {"name": "New", "plan": "free"}
        await call_admin("PUT /admin/v1/organizations/{id}", organization, fields, id=organization)
        await call_member_routes("organizations", organization)
        await call_admin("PUT /admin/v1/projects/{id}", project, {"organizationId": organization}, id=project)
        await call_admin("PUT /admin/v1/projects/{id}/policies/{policy}", "eu", {}, id=project, policy="eu")
        key = await call_admin("POST /admin/v1/keys", project, {"projectId": project, "scopes": []})
        await call_admin("DELETE /admin/v1/keys/{id}", key["id"], id=key["id"])
        await call_admin("POST /admin/v1/portal-links", project, {"projectId": project})
        selection = {"project": project}
        await call_admin("POST /admin/v1/pauses", project, selection)
        await call_admin("DELETE /admin/v1/pauses", project, query=selection)
        until = clock.format_rfc3339(clock.get_time_ms() + clock.HOUR_MS)
        body = selection | {"until": until, "yes": True}
        cancellation = await call_admin("POST /admin/v1/cancellations", project, body)
        await call_admin("DELETE /admin/v1/cancellations/{id}", project, id=cancellation["id"])
        job = await call_admin("POST /admin/v1/replays", project, selection | {"yes": True})
        await call_admin("POST /admin/v1/replays/{id}/cancel", job["jobId"], id=job["jobId"])

    async def call_source_routes():
        async with SourceTopic(engine) as topic:
            body = {"topic": topic.name, "kind": "messages", "record": "{{value}}"}
            await call_admin("PUT /admin/v1/sources/{name}", name, body, name=name)
            await call_admin("DELETE /admin/v1/sources/{name}", name, name=name)

    async def call_erasure_route():
        body = {"project": (await engine.create_tenant()).project, "yes": True}
        erasure = await call_admin("POST /admin/v1/erasures", None, body)
        expected_targets["POST /admin/v1/erasures"] = erasure["id"]

    await asyncio.gather(
        call_tenant_routes(),
        call_installation_routes(),
        call_project_routes(),
        call_source_routes(),
        call_erasure_route(),
    )
    assert expected_targets.keys() == CHANGE_ROUTES.keys(), "Add a call for each new route."
    for request_line, target in expected_targets.items():
        entries = await wait_for_log_entries(engine, actor=f"{prefix} {request_line}")
        assert [entry["actor"]["id"] for entry in entries] == [clients[request_line].id], request_line
        assert target in (get_target_ids(entries[0]) or [None]), request_line


@pytest.fixture
async def frozen_api(engine):
    """Yield the URL of an in-process API whose rate limit buckets never refill, and its rate limiter."""
    runtime, rate_limiter = Runtime(engine.settings, engine.db, 4), RateLimiter(lambda: 0)
    config_cache = ConfigCache(engine.db, engine.settings.brand)
    admission = AdmissionController(runtime, config_cache, rate_limiter)
    services = Services(config_cache, Publisher(engine.settings), admission)
    refresh_task = asyncio.create_task(config_cache.run_refresh_loop())
    async with TestServer(create_application(runtime, services)) as server:
        yield str(server.make_url("")), rate_limiter
    refresh_task.cancel()


async def test_an_empty_bucket_refuses_every_change_by_the_tenant_and_nothing_else(
    engine, receiver, frozen_api
):
    base_url, rate_limiter = frozen_api
    (tenant, enterprise), operator_key, service_key = await asyncio.gather(
        create_enterprise_tenant(engine),
        create_operator_key(engine, "unlimited"),
        create_service_key(engine, "webhooks:write"),
    )
    calls = await build_route_calls(tenant, enterprise, receiver)
    for owner in (
        f"project:{tenant.project}",
        f"organization:{tenant.organization}",
        f"enterprise:{enterprise}",
    ):
        with suppress(RateLimitedError):
            while True:
                rate_limiter.consume_token(owner)
    user = replace(tenant.user, base_url=base_url)
    for route in ROUTES:
        if call := calls.get(request_line := f"{route.method} {route.path}"):
            response = await send_call(user, request_line, call, tenant.project)
            if route.method == "GET":
                assert response.status == 200, request_line
            else:
                assert response.status_and_code == (429, "RATE_LIMITED"), request_line
                assert response.headers["Retry-After"] == "1"
    request_line = "POST /v1/endpoints/{id}/test"
    portal = replace(await create_portal(engine, tenant.project), base_url=base_url)
    assert (await send_call(portal, request_line, calls[request_line], None)).status == 429
    for api in engine.operator, operator_key, service_key:
        client = replace(api, base_url=base_url)
        assert (await send_call(client, request_line, calls[request_line], tenant.project)).status == 202
