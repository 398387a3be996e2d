"""Measures the latency of routes, pages and commands, with a short history and with a long one."""

import re
from types import SimpleNamespace

from tests.bench.commands import time_commands
from tests.bench.stopwatch import Stopwatch
from tests.bench.writes import ROUNDS, time_source_writes, time_writes
from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tests.support.history import seed_history
from tests.support.replays import ALL_TIME
from tests.support.tenants import Tenant, make_unique_id
from tests.support.waiting import wait_until
from tidings.api.role import ROUTES
from tidings.core import clock

DAYS = 30
_INSERT_REJECTS = """
    insert into record_outcomes (id, kind, record_origin, outcome, reason, message, owner, subject)
    select id, kind, '0:0', 'rejected', 'INVALID_RECORD', 'No.', owner, subject from events
    where id::text like '%0' on conflict do nothing
"""
_IS_IDLE_QUERY = """
    select not exists (select from replay_jobs where state = 'running')
        and not exists (select from outbox) and not exists (select from backlog)
        and (select min(watermark) > $1 from checkpoints where stage = 'projector')
"""


class Interfaces:
    """Uses one tenant that has every type of resource for reads, and a spare tenant for writes."""

    async def set_up(self, engine, sink, source_topic):
        self.engine, self.enterprise = engine, make_unique_id("ent")
        admin, mock_endpoint = engine.operator, SimpleNamespace(url=sink.build_url(0, "interfaces"))
        await admin.put(f"/admin/v1/enterprises/{self.enterprise}", {"name": "Test"})
        self.tenant = tenant = await Tenant.create(engine, enterprise=self.enterprise)
        await admin.put(
            f"/admin/v1/enterprises/{self.enterprise}/members/{tenant.user_id}", {"role": "owner"}
        )
        await admin.post("/admin/v1/origins", {"origin": f"https://{sink.hosts[0]}"})
        self.healthy_id, self.failing_id = [
            (await tenant.create_payment_webhook(mock_endpoint))["id"] for _ in range(2)
        ]
        webhook_body = {"url": mock_endpoint.url, "events": ["app.rename"]}
        enterprise_webhook = await tenant.user.post(
            f"/v1/enterprises/{self.enterprise}/webhooks", webhook_body
        )
        replay = await admin.post(
            "/admin/v1/replays",
            {
                "project": tenant.project,
                "since": clock.format_rfc3339(clock.get_time_ms() - clock.MINUTE_MS),
                "yes": True,
            },
        )
        self.source_definition = {"topic": source_topic.name, "kind": "messages", "record": "{{value}}"}
        await admin.put("/admin/v1/sources/orders", self.source_definition)
        message_endpoint_id = (await tenant.create_message_endpoint(mock_endpoint))["id"]
        tenant_replay = await tenant.key.post(f"/v1/endpoints/{message_endpoint_id}/replay", ALL_TIME)
        # The value of each path parameter, keyed by the part of the path that precedes it.
        self.path_values = {
            "v1/webhooks": self.healthy_id,
            "payments": "pay_100",
            "trace": "pay_100",
            "organizations": tenant.organization,
            "enterprises": self.enterprise,
            f"{tenant.organization}/webhooks": (await tenant.create_audit_webhook(mock_endpoint))["id"],
            f"{self.enterprise}/webhooks": enterprise_webhook["id"],
            "audit-operations": "app.rename",
            "endpoints": message_endpoint_id,
            "members": tenant.user_id,
            "projects": tenant.project,
            "policies": "default",
            "keys": tenant.key.id,
            "admin/v1/replays": replay["jobId"],
            "replays": tenant_replay["jobId"],
            "sources": "orders",
        }
        self.url, self.spare = mock_endpoint.url, await Tenant.create(engine)
        spare = self.spare
        self.spare_path_values = {
            "/v1/webhooks/{id}": [(await spare.create_payment_webhook(mock_endpoint))["id"]],
            "/v1/endpoints/{id}": [(await spare.create_message_endpoint(mock_endpoint))["id"]],
        }
        await admin.put(f"/admin/v1/enterprises/{(enterprise := make_unique_id('ent'))}", {"name": "Spare"})
        await admin.put(f"/admin/v1/enterprises/{enterprise}/members/{spare.user_id}", {"role": "owner"})
        for owner_type, owner in ("organizations", spare.organization), ("enterprises", enterprise):
            webhook = await spare.user.post(f"/v1/{owner_type}/{owner}/webhooks", webhook_body)
            self.spare_path_values[f"/v1/{owner_type}/{{owner}}/webhooks/{{id}}"] = [owner, webhook["id"]]

    async def add_history(self, count):
        db = self.engine.db
        await seed_history(db, self.healthy_id, count * 9 // 10, days=DAYS)
        await seed_history(db, self.failing_id, count // 10, delivered="false", days=DAYS)
        for sql in _INSERT_REJECTS, "vacuum analyze", "checkpoint":
            await db.execute(sql, timeout=1800)
        self.path_values["deliveries"] = await db.fetchval(
            "select id from deliveries order by id offset 40 limit 1"
        )

    def _fill_path_parameters(self, path):
        while match := re.search(r"/{\w+}", path):
            prefix = path[: match.start()]
            id_ = next(id_ for part, id_ in self.path_values.items() if prefix.endswith(part))
            path = f"{prefix}/{id_}{path[match.end() :]}"
        return path

    def _list_read_requests(self):
        tenant, admin = self.tenant, self.engine.operator
        for route in ROUTES:
            if route.method == "GET":
                api = (
                    admin if route.is_admin_route else tenant.user if "{owner}" in route.path else tenant.key
                )
                yield f"GET {route.path}", api, self._fill_path_parameters(route.path)
        for query in "state=dead", "state=expired", "failing=true", "paymentId=pay_2", "type=no.such.type":
            yield f"GET /v1/deliveries?{query}", tenant.key, f"/v1/deliveries?{query}"

    def _list_pages(self):
        base, delivery = get_section_path(self.tenant, "payments"), self.path_values["deliveries"]
        return {
            "endpoints": base,
            "an endpoint": f"{base}/endpoints/{self.healthy_id}",
            "a failing endpoint": f"{base}/endpoints/{self.failing_id}",
            "deliveries": f"{base}/deliveries",
            "old deliveries": f"{base}/deliveries?cursor={delivery}",
            "dead deliveries": f"{base}/deliveries?state=dead",
            "a state with no deliveries": f"{base}/deliveries?state=expired",
            "a filter with no match": f"{base}/deliveries?state=delivered&endpoint={self.failing_id}",
            "a search": f"{base}/deliveries?q=pay_2",
            "a search with no match": f"{base}/deliveries?q=pay_none",
            "a delivery": f"{base}/deliveries/{delivery}",
            "audit": get_section_path(self.tenant, "audit"),
            "messages": get_section_path(self.tenant, "messages"),
            "status": "/dashboard/operator",
            **{name: f"/dashboard/operator/{name}" for name in ("origins", "rejects", "replays", "sources")},
            "trace": "/dashboard/operator/trace?q=pay_2",
        }

    async def measure_latencies(self):
        stopwatch, dashboard = Stopwatch(), DashboardClient(self.engine)

        async def load_page(path):
            assert (await dashboard.get(path)).status == 200, path

        async with dashboard.http:
            await load_page(await create_sign_in_link(self.engine))
            for name, path in self._list_pages().items():
                for _ in range(ROUNDS):
                    await stopwatch.time_call(f"page: {name}", load_page(path))
        for name, api, path in self._list_read_requests():
            for _ in range(ROUNDS):
                await stopwatch.time_call(name, api.get(path))
        await time_commands(stopwatch, self.tenant, self.spare, self.url, self.source_definition)
        await time_writes(
            stopwatch, self.spare, self.spare_path_values, self.url, clock.get_time_ms() - DAYS * clock.DAY_MS
        )
        await time_source_writes(stopwatch, self.engine, self.source_definition)
        stopwatch.assert_timed(f"{route.method} {route.path}" for route in ROUTES)
        now = clock.get_time_ms()
        await wait_until(lambda: self.engine.db.fetchval(_IS_IDLE_QUERY, now), interval=0.2)
        return stopwatch.get_median_milliseconds()
