"""Every route and page is requested with a portal link, a read-only link and a service key."""

import asyncio
import re
from contextlib import AsyncExitStack
from itertools import product

import pytest

from tests.support.dashboard import DashboardClient
from tests.support.portal import create_portal, create_service_key
from tests.support.route_calls import build_route_calls, create_enterprise_tenant, send_call
from tidings.api.role import ROUTES
from tidings.dashboard.app import PAGES

NOT_FOUND, READ_ONLY = (404, "NOT_FOUND"), (403, "READ_ONLY")
SCOPE_REQUIRED, OPERATOR_ONLY = (403, "SCOPE_REQUIRED"), (403, "OPERATOR_ONLY")
TENANTS_WRITE_ROUTES = {"PUT /admin/v1/projects/{id}", "POST /admin/v1/portal-links"}


def get_route_kind(request_line, call):
    if "owner" in call.ids:
        return "audit"
    return "payments" if call.policy_bound or "/v1/webhooks" in request_line else "messages"


def expand_page_pattern(pattern, ids):
    """Yield each path that `pattern` matches with `ids`. `{id}` is looked up by the preceding segment."""
    pattern = re.sub(r"([\w-]+)/{id}", lambda match: f"{match[1]}/{ids[match[1]]}", pattern)
    pattern = re.sub(r"{owner_type:[^}]+}s/{owner}/{kind}", ids["section"], pattern).replace(
        "{name}", "orders"
    )
    parts = re.split(r"{\w+:([^}]+)}", pattern)  # odd items are alternatives, such as `on|off`
    for choice in product(*(part.split("|") if index % 2 else [part] for index, part in enumerate(parts))):
        path = "/dashboard" + "".join(choice)
        assert "{" not in path, f"Add an id for {pattern}."
        yield path


class Walk:
    """One tenant's resources, and the sessions and keys that are tried against them."""

    async def set_up(self, engine, receiver):
        self.engine = engine
        (self.tenant, self.enterprise), other_tenant = await asyncio.gather(
            create_enterprise_tenant(engine), engine.create_tenant()
        )
        project, self.other_project = self.tenant.project, other_tenant.project
        self.calls, self.tenants_key, self.read_key, self.webhooks_key = await asyncio.gather(
            build_route_calls(self.tenant, self.enterprise, receiver),
            create_service_key(engine, "tenants:write"),
            create_service_key(engine, "webhooks:read"),
            create_service_key(engine, "webhooks:read", "webhooks:write"),
        )
        both_kinds = ["messages", "payments"]
        self.portals = {
            "messages": await create_portal(engine, project, self.tenants_key),
            "payments": await create_portal(engine, project, kinds=["payments"]),
        }
        self.read_only = await create_portal(engine, project, kinds=both_kinds, readOnly=True)
        self.outsider = await create_portal(engine, self.other_project, kinds=both_kinds)

    async def check_routes_without_an_owner(self):
        portals = [*self.portals.values(), self.read_only]
        for route in ROUTES:
            request_line, path = f"{route.method} {route.path}", re.sub(r"{\w+}", "missing", route.path)
            if request_line in self.calls:
                continue
            keys = [self.webhooks_key] + [self.tenants_key] * (request_line not in TENANTS_WRITE_ROUTES)
            assert route.is_admin_route or path.startswith("/v1/publish/"), f"Add a call for {request_line}."
            for api in *portals, *keys:
                response = await api.call(route.method, path)
                assert response.status_and_code in (OPERATOR_ONLY, SCOPE_REQUIRED, READ_ONLY), request_line

    async def check_tenant_routes(self):
        for request_line, call in self.calls.items():
            kind, is_read = get_route_kind(request_line, call), request_line.startswith("GET")

            async def send(api, project=self.tenant.project, request_line=request_line, call=call):
                return await send_call(api, request_line, call, project)

            denials = [(self.outsider, NOT_FOUND)]
            denials += [(api, NOT_FOUND) for name, api in self.portals.items() if name != kind]
            if kind == "audit":
                denials += [(self.read_only, NOT_FOUND if is_read else READ_ONLY)]
                denials += [(api, NOT_FOUND) for api in (self.tenants_key, self.webhooks_key)]
            else:
                denials += [(self.tenants_key, SCOPE_REQUIRED)]
                denials += [] if is_read else [(self.read_only, READ_ONLY), (self.read_key, SCOPE_REQUIRED)]
            for api, expected in denials:
                assert (await send(api)).status_and_code == expected, request_line
            for project in [None, self.other_project] if call.ids else []:
                assert (await send(self.outsider, project)).status_and_code == NOT_FOUND, request_line
            if kind != "audit":  # the denials prove nothing unless the same request can succeed
                for api in self.portals[kind], *[self.read_only, self.read_key] * is_read:
                    assert (response := await send(api)).status < 300, (request_line, response.body)

    def get_page_ids(self, kind):
        def get_id(request_line):
            return self.calls[request_line].ids["id"]

        endpoint_route, delivery_route = {
            "messages": ("GET /v1/endpoints/{id}", "POST /v1/deliveries/{id}/resend"),
            "payments": ("GET /v1/webhooks/{id}", "GET /v1/deliveries/{id}"),
            "audit": ("GET /v1/organizations/{owner}/webhooks/{id}", "GET /v1/deliveries/{id}"),
        }[kind]
        owner = (
            f"organizations/{self.tenant.organization}"
            if kind == "audit"
            else f"projects/{self.tenant.project}"
        )
        return {
            "section": f"{owner}/{kind}",
            "endpoints": get_id(endpoint_route),
            "deliveries": get_id(delivery_route),
            "replays": get_id("GET /v1/replays/{id}"),
        }

    async def check_denied_pages(self, client, allowed_kinds, *, is_read_only):
        """Request each page that the session must not reach. A POST has the session's valid CSRF token."""
        form = (await client.get("/dashboard")).hidden_fields
        requests = {
            (method, path)
            for (method, pattern, _), kind in product(PAGES, ("messages", "payments", "audit"))
            if pattern not in ("", "/", "/sign-out")
            and ("{kind}" not in pattern or kind not in allowed_kinds or (is_read_only and method != "GET"))
            for path in expand_page_pattern(pattern, self.get_page_ids(kind))
        }
        assert len(requests) > 30
        for method, path in requests:
            page = await client.request(method, path, data=form if method == "POST" else None)
            assert page.status in (403, 404), (method, path)
            assert "out of date" not in page.text
            assert self.tenant.organization not in page.html

    async def crawl_pages(self, client):
        """Follow every link, check that each page opens, and return the pages by path."""
        pages, unvisited_paths = {}, ["/dashboard/"]
        while unvisited_paths:
            if (path := unvisited_paths.pop()) not in pages:
                page = pages[path] = await client.get(path)
                assert (page.status, self.tenant.organization in page.html) == (200, False), path
                unvisited_paths += [
                    link["href"] for link in page.find_all("a") if link["href"].startswith("/")
                ]
        return pages

    async def check_pages(self):
        async with AsyncExitStack() as stack:

            async def sign_in(portal):
                client = DashboardClient(self.engine)
                await stack.enter_async_context(client.http)
                assert (await client.get(portal.url)).status == 200
                return client

            messages, payments, read_only, outsider = await asyncio.gather(
                *map(sign_in, [*self.portals.values(), self.read_only, self.outsider])
            )
            await asyncio.gather(
                self.check_denied_pages(messages, ["messages"], is_read_only=False),
                self.check_denied_pages(payments, ["payments"], is_read_only=False),
                self.check_denied_pages(read_only, ["messages", "payments"], is_read_only=True),
                self.check_denied_pages(outsider, [], is_read_only=False),
            )
            pages, _, read_only_pages = await asyncio.gather(
                *map(self.crawl_pages, (messages, payments, read_only))
            )
            form_paths = [
                path for path in pages if path.endswith(("/new", "/edit", "/rotate", "/delete", "/replay"))
            ]
            assert len(form_paths) >= 5
            for path in form_paths:
                assert (await read_only.get(path)).status == 403, path

            job_path = "/dashboard/{section}/replays/{replays}".format(**self.get_page_ids("messages"))
            read_only_pages[job_path] = await read_only.get(job_path)
            assert len(read_only_pages) > 10
            for path, page in read_only_pages.items():
                actions = [form["action"] for form in page.find_all("form") if form.get("method") == "post"]
                assert actions == ["/dashboard/sign-out"], path
                assert not [button for button in page.find_all("button") if "disabled" in button], path

            token = self.webhooks_key.token
            credentials = {"Authorization": f"Bearer {token}", "Cookie": f"tidings_session={token}"}
            anonymous = DashboardClient(self.engine)
            await stack.enter_async_context(anonymous.http)
            for method, pattern, _ in PAGES:
                for path in expand_page_pattern(pattern, self.get_page_ids("messages")):
                    assert (await anonymous.request(method, path, headers=credentials)).status == 401, path


@pytest.fixture
async def walk(engine, receiver):
    await (walk := Walk()).set_up(engine, receiver)
    return walk


async def test_no_portal_or_service_key_reaches_another_project_another_kind_or_a_wider_right(walk):
    await asyncio.gather(walk.check_routes_without_an_owner(), walk.check_pages())
    for kind, portal in walk.portals.items():
        listed = {item["type"].partition(".")[0] for item in (await portal.get("/v1/deliveries"))["items"]}
        assert listed == {"payment" if kind == "payments" else "invoice"}
    await walk.check_tenant_routes()  # last, because it deletes the endpoints
