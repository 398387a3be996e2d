"""Times every route that writes, using tenants other than the one whose history is measured."""

import asyncio

from tests.support.history import seed_history
from tests.support.tenants import ALL_SCOPES, make_idempotency_header, make_unique_id
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.storage.config_lease import DEFAULT_LEASE_SECONDS

CHANGE_ROUNDS = 3
ROUNDS = 9


async def time_writes(stopwatch, spare, ids, url, since):
    """`spare` is a tenant, and `ids` maps the path of each of its endpoints to the path's parameters."""

    async def time_config_changes(round_number):
        # A configuration change spends most of its time waiting for the lease, so the rounds overlap,
        # staggered across one lease period.
        await asyncio.sleep(round_number * DEFAULT_LEASE_SECONDS / CHANGE_ROUNDS)
        await _TenantLifecycle(stopwatch, spare.engine, url, since).time_routes()

    await asyncio.gather(*map(time_config_changes, range(CHANGE_ROUNDS)))
    await _time_other_writes(stopwatch, spare, ids)


async def time_source_writes(stopwatch, engine, definition):
    path = "/admin/v1/sources/{name}"
    for _ in range(CHANGE_ROUNDS):
        for line, body in (
            (f"POST {path}/preview", definition),
            (f"PUT {path}", definition),
            (f"DELETE {path}", None),
        ):
            await stopwatch.time_route(engine.operator, line, "spare", body=body)


async def _time_other_writes(stopwatch, tenant, ids):
    """Times the routes that do not change the configuration."""
    time_route, admin, db = stopwatch.time_route, tenant.engine.operator, tenant.engine.db
    [webhook] = ids["/v1/webhooks/{id}"]
    for _ in range(ROUNDS):
        await seed_history(db, webhook, 1, delivered="false")
        dead_delivery = (await tenant.key.get("/v1/deliveries", state="dead"))["items"][0]
        await time_route(
            tenant.key, "POST /v1/webhooks/{id}/retry", webhook, body={"deliveryId": dead_delivery["id"]}
        )
        for path, path_values in ids.items():
            await time_route(
                tenant.user if "{owner}" in path else tenant.key, f"POST {path}/test", *path_values
            )
        await time_route(admin, "POST /admin/v1/sign-ins", body={"userId": tenant.user_id})
        await time_route(admin, "POST /admin/v1/operator-sign-ins", body={})
        await time_route(admin, "POST /admin/v1/portal-links", body={"projectId": tenant.project})
        await time_route(admin, "POST /admin/v1/erasures", body={"project": tenant.project}, note="preview")
        await time_route(admin, "POST /v1/publish/audit", body=tenant.build_audit_record())
        await time_route(admin, "POST /v1/publish/messages", body=tenant.build_message())
        for count in 1, 1000:
            records = [tenant.build_payment(f"pay_new{n}", projectId="other") for n in range(count)]
            await time_route(admin, "POST /v1/publish/payments", body=records, note=f"of {count}")


async def _create_delivery(api, state):
    """Publishes a message, and returns the id of its delivery once that is in `state`."""
    await api.post("/v1/publish/messages", {"type": f"bench.{state}", "data": {}})

    async def find_deliveries():
        return (await api.get("/v1/deliveries", type=f"bench.{state}", state=state))["items"]

    return (await wait_until(find_deliveries, interval=0.1))[0]["id"]


class _TenantLifecycle:
    """Creates and uses a new tenant, and leaves no endpoint, pause, job or cancellation active."""

    def __init__(self, stopwatch, engine, url, since):
        self._time_route = stopwatch.time_route
        self._engine = engine
        self._url = url
        self._since = clock.format_rfc3339(since)

    async def _time_admin_route(self, line, *ids, **body):
        return await self._time_route(self._engine.operator, line, *ids, body=body)

    async def time_routes(self):
        admin = self._time_admin_route
        enterprise, organization, project, user = map(make_unique_id, ("ent", "org", "prj", "usr"))
        await admin("PUT /admin/v1/enterprises/{id}", enterprise, name="Test")
        await admin("PUT /admin/v1/organizations/{id}", organization, name="Test", plan="enterprise")
        await admin("PUT /admin/v1/projects/{id}", project, organizationId=organization)
        await admin("PUT /admin/v1/projects/{id}/policies/{policy}", project, "other")
        await admin("PUT /admin/v1/audit-operations/{name}", "bench.run")
        await admin("PUT /admin/v1/event-types/{name}", project, description="Test")
        await admin("DELETE /admin/v1/event-types/{name}", project)
        await admin("POST /admin/v1/pauses", project=project)
        await self._time_route(self._engine.operator, "DELETE /admin/v1/pauses", project=project)
        key = await admin("POST /admin/v1/keys", projectId=project, scopes=ALL_SCOPES)
        await self._time_payment_routes(self._engine.create_api_client(key["key"]))
        await self._time_message_routes(self._engine.create_api_client(key["key"]), project)
        await self._time_cancellation_withdrawal(project)
        await admin("DELETE /admin/v1/keys/{id}", key["id"])
        for owner_type, owner in ("organizations", organization), ("enterprises", enterprise):
            member = f"/admin/v1/{owner_type}/{{id}}/members/{{user}}"
            await admin(f"PUT {member}", owner, user, role="owner")
            await self._time_audit_routes(
                await self._engine.sign_in(user), f"/v1/{owner_type}/{{owner}}/webhooks", owner
            )
            await admin(f"DELETE {member}", owner, user)
        origin = f"https://{project.replace('_', '-')}.your-app-domain.com"  # used by no endpoint
        await admin("POST /admin/v1/origins", origin=origin)
        await self._time_route(self._engine.operator, "DELETE /admin/v1/origins", origin=origin)

    async def _time_cancellation_withdrawal(self, project):
        until = clock.format_rfc3339(clock.get_time_ms() + clock.HOUR_MS)
        result = await self._time_admin_route(
            "POST /admin/v1/cancellations", project=project, until=until, yes=True
        )
        await self._time_admin_route("DELETE /admin/v1/cancellations/{id}", result["id"])

    async def _time_payment_routes(self, api):
        time_route, path = self._time_route, "/v1/webhooks/{id}"
        webhook = await time_route(
            api,
            "POST /v1/webhooks",
            body={"name": "New", "url": self._url},
            headers=make_idempotency_header(),
        )
        await time_route(
            api, f"POST {path}/rotate", webhook["id"], body={"version": 1}, headers=make_idempotency_header()
        )
        await time_route(api, f"PUT {path}", webhook["id"], body={"enabled": False, "version": 2})
        await time_route(api, f"PATCH {path}", webhook["id"], body={"name": "Renamed", "version": 3})
        await time_route(api, f"DELETE {path}", webhook["id"])

    async def _time_audit_routes(self, api, path, owner):
        webhook = await self._time_route(
            api, f"POST {path}", owner, body={"url": self._url, "events": ["app.rename"]}
        )
        for line in f"PATCH {path}/{{id}}", f"POST {path}/{{id}}/rotate", f"DELETE {path}/{{id}}":
            await self._time_route(api, line, owner, webhook["id"], body={})

    async def _time_message_routes(self, api, project):
        time_route, path = self._time_route, "/v1/endpoints/{id}"
        endpoint_id = (await time_route(api, "POST /v1/endpoints", body={"url": self._url}))["id"]
        job = await time_route(api, f"POST {path}/replay", endpoint_id, body={"since": self._since})
        await time_route(api, "POST /v1/replays/{id}/cancel", job["jobId"], body={})
        await time_route(
            api, "POST /v1/deliveries/{id}/resend", await _create_delivery(api, "delivered"), body={}
        )
        for line in f"PATCH {path}", f"POST {path}/rotate", f"POST {path}/pause":
            await time_route(api, line, endpoint_id, body={})
        await time_route(
            api, "POST /v1/deliveries/{id}/cancel", await _create_delivery(api, "pending"), body={}
        )
        await time_route(api, f"POST {path}/resume", endpoint_id, body={})
        job = await self._time_admin_route(
            "POST /admin/v1/replays", project=project, since=self._since, yes=True
        )
        await self._time_admin_route("POST /admin/v1/replays/{id}/cancel", job["jobId"])
        await time_route(api, f"DELETE {path}", endpoint_id)
