"""Tenant isolation: every route is called by each principal that must be denied."""

import asyncio
import re

from tests.support.route_calls import build_route_calls, create_enterprise_tenant, send_call
from tidings.api.role import ROUTES
from tidings.core import clock


async def test_every_route_denies_another_tenant_and_another_policy(engine, receiver):
    (tenant, enterprise), (outsider, _) = await asyncio.gather(
        *(create_enterprise_tenant(engine) for _ in range(2))
    )
    calls, other_policy = await asyncio.gather(
        build_route_calls(tenant, enterprise, receiver), tenant.create_api_key("payroll")
    )
    records = {
        "payments": tenant.build_payment(policyId="default"),
        "audit": tenant.build_audit_record(),
        "messages": tenant.build_message(),
    }
    tenant_routes = set()

    for route in ROUTES:
        request_line, path = f"{route.method} {route.path}", re.sub(r"{\w+}", tenant.organization, route.path)
        assert (await engine.create_api_client("wrong").call(route.method, path)).status_and_code == (
            401,
            "UNAUTHENTICATED",
        ), request_line
        if route.is_admin_route:
            for api in tenant.key, tenant.user:
                assert (await api.call(route.method, path)).status_and_code == (403, "OPERATOR_ONLY"), (
                    request_line
                )
        elif record := records.get(path.removeprefix("/v1/publish/")):
            # These routes name no resource, so a 403 discloses nothing.
            for api in outsider.key, outsider.user, *[other_policy] * ("policyId" in record):
                assert (await api.call(route.method, path, record)).status == 403, request_line
        else:
            assert request_line in calls, f"Add a call for {request_line} to `build_route_calls`."
            tenant_routes.add(request_line)

    for request_line in filter(tenant_routes.__contains__, calls):
        call = calls[request_line]
        # If the call names a resource, also request it under the outsider's own project.
        for project in [tenant.project, *[outsider.project] * bool(call.ids)]:
            for api in outsider.key, outsider.user:
                assert (await send_call(api, request_line, call, project)).status_and_code == (
                    404,
                    "NOT_FOUND",
                ), request_line
        for api in [outsider.key] * bool(call.ids) + [other_policy] * call.policy_bound:
            assert (await send_call(api, request_line, call, None)).status_and_code == (404, "NOT_FOUND"), (
                request_line
            )
        own = await send_call(tenant.user, request_line, call, tenant.project)
        assert own.status < 300, (
            f"{request_line} must work for its owner, or the 404s prove nothing: {own.body}"
        )


async def test_delivery_list_without_an_endpoint_filter_is_scoped_to_the_caller(engine, receiver):
    tenant, other_tenant, since = (
        await engine.create_tenant(),
        await engine.create_tenant(),
        clock.format_rfc3339(clock.get_time_ms()),
    )
    endpoints = await asyncio.gather(
        tenant.create_message_endpoint(receiver.create_endpoint()),
        tenant.create_audit_webhook(receiver.create_endpoint()),
        other_tenant.create_message_endpoint(receiver.create_endpoint()),
    )
    await engine.publish("messages", tenant.build_message(), other_tenant.build_message())
    await engine.publish("audit", tenant.build_audit_record())
    await asyncio.gather(*(tenant.wait_for_deliveries(endpoint, "delivered", 1) for endpoint in endpoints))
    ids, outsider = [endpoint["id"] for endpoint in endpoints], await engine.sign_in("nobody")
    for api, count in (outsider, 0), (tenant.key, 1), (tenant.user, 2), (engine.operator, 3):
        items = (await api.get("/v1/deliveries", state="delivered", since=since))["items"]
        assert {item["endpointId"] for item in items}.intersection(ids) == set(ids[:count])
