"""A valid request for every route, for the tests that walk the route table."""

import asyncio
from dataclasses import dataclass, field

from tests.support.replays import ALL_TIME
from tests.support.tenants import Tenant, make_idempotency_header, make_unique_id
from tidings.core import clock


@dataclass
class RouteCall:
    """A request that succeeds for the tenant that owns the resources in `ids`."""

    ids: dict = field(default_factory=dict)
    body: object = None
    policy_bound: bool = False  # whether a key of another policy of that project is also denied


async def build_route_calls(tenant, enterprise, receiver):
    """Return a RouteCall for each tenant route, keyed by method and path."""
    engine, mock_endpoint = tenant.engine, receiver.create_endpoint()
    audit_body = {"url": mock_endpoint.url, "events": "all"}
    owners = {"organizations": tenant.organization, "enterprises": enterprise}
    payments, messages, *audits = await asyncio.gather(
        tenant.create_payment_webhook(receiver.create_endpoint(default_response=500)),
        tenant.create_message_endpoint(mock_endpoint),
        *(
            tenant.user.post(f"/v1/{collection}/{id_}/webhooks", audit_body)
            for collection, id_ in owners.items()
        ),
    )
    await engine.operator.post("/admin/v1/origins", {"origin": receiver.origin})
    await engine.publish("payments", tenant.build_payment())
    [dead_delivery] = await tenant.wait_for_deliveries(payments, "dead", 1)
    failing = await tenant.create_message_endpoint(
        receiver.create_endpoint(default_response=500), retryDelays=[3600]
    )
    await engine.publish("messages", tenant.build_message())
    [pending_delivery] = await tenant.wait_for_deliveries(failing, "pending", 1)
    [message_delivery] = await tenant.wait_for_deliveries(messages, "delivered", 1)
    job = await tenant.key.post(f"/v1/endpoints/{messages['id']}/replay", ALL_TIME)

    def build_webhook_call(body=None):
        return RouteCall({"id": payments["id"]}, body, policy_bound=True)

    def build_endpoint_call(body=None):
        return RouteCall({"id": messages["id"]}, body)

    calls = {
        "GET /v1/webhooks": RouteCall(),
        "POST /v1/webhooks": RouteCall(body={"name": "New", "url": mock_endpoint.url}),
        "GET /v1/webhooks/{id}": build_webhook_call(),
        "POST /v1/webhooks/{id}/test": build_webhook_call(),
        "POST /v1/webhooks/{id}/retry": build_webhook_call({"deliveryId": dead_delivery["id"]}),
        "PUT /v1/webhooks/{id}": build_webhook_call({"enabled": True, "version": 1}),
        "POST /v1/webhooks/{id}/rotate": build_webhook_call({"version": 2}),
        "PATCH /v1/webhooks/{id}": build_webhook_call({"name": "Renamed", "version": 3}),
        "GET /v1/payments/{id}/events": RouteCall({"id": "pay_1"}, policy_bound=True),
        "GET /v1/deliveries": RouteCall({"endpointId": payments["id"]}, policy_bound=True),
        "GET /v1/deliveries/{id}": RouteCall({"id": dead_delivery["id"]}, policy_bound=True),
        "DELETE /v1/webhooks/{id}": build_webhook_call(),
        "GET /v1/messages": RouteCall(),
        "GET /v1/event-types": RouteCall(),
        "GET /v1/endpoints": RouteCall(),
        "POST /v1/endpoints": RouteCall(body={"url": mock_endpoint.url}),
        "GET /v1/endpoints/{id}": build_endpoint_call(),
        "PATCH /v1/endpoints/{id}": build_endpoint_call({"description": "Edited"}),
        "POST /v1/endpoints/{id}/rotate": build_endpoint_call(),
        "POST /v1/endpoints/{id}/test": build_endpoint_call(),
        "POST /v1/endpoints/{id}/pause": build_endpoint_call(),
        "POST /v1/endpoints/{id}/resume": build_endpoint_call(),
        "POST /v1/deliveries/{id}/resend": RouteCall({"id": message_delivery["id"]}),
        "POST /v1/deliveries/{id}/cancel": RouteCall({"id": pending_delivery["id"]}),
        "GET /v1/endpoints/{id}/replays": build_endpoint_call(),
        "GET /v1/replays/{id}": RouteCall({"id": job["jobId"]}),
        "POST /v1/replays/{id}/cancel": RouteCall({"id": job["jobId"]}),
        "POST /v1/endpoints/{id}/replay": build_endpoint_call(
            {"since": clock.format_rfc3339(clock.get_time_ms() - clock.HOUR_MS)}
        ),
        "DELETE /v1/endpoints/{id}": build_endpoint_call(),
    }
    for (collection, owner), webhook in zip(owners.items(), audits, strict=True):
        for request_line, body in {
            "GET */audit-log": None,
            "GET */webhooks": None,
            "POST */webhooks": audit_body,
            "GET */webhooks/{id}": None,
            "PATCH */webhooks/{id}": {"description": "Edited"},
            "POST */webhooks/{id}/rotate": None,
            "POST */webhooks/{id}/test": None,
            "DELETE */webhooks/{id}": None,
        }.items():
            ids = {"owner": owner, "id": webhook["id"]}
            calls[request_line.replace("*", f"/v1/{collection}/{{owner}}")] = RouteCall(
                ids, body, policy_bound=True
            )
    return calls


async def create_enterprise_tenant(engine):
    enterprise = make_unique_id("ent")
    await engine.operator.put(f"/admin/v1/enterprises/{enterprise}", {"name": "Test"})
    tenant = await Tenant.create(engine, enterprise=enterprise)
    await engine.operator.put(
        f"/admin/v1/enterprises/{enterprise}/members/{tenant.user_id}", {"role": "owner"}
    )
    return tenant, enterprise


async def send_call(api, request_line, call, project, headers=None):
    method, path = request_line.split()
    query = {"projectId": project, "endpointId": call.ids.get("endpointId")}
    query = {name: value for name, value in query.items() if value}
    if "owner" in call.ids or path == "/v1/deliveries/{id}":  # these routes have no `projectId` parameter
        query = {}
    return await api.call(
        method, path.format(**call.ids), call.body, headers=headers or make_idempotency_header(), **query
    )
