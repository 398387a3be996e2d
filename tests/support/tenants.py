"""A tenant created through the API: an organization with an owner, a project and an API key."""

import asyncio
import uuid
from dataclasses import dataclass

from tests.support.http import ApiClient
from tests.support.waiting import wait_until

ALL_SCOPES = ["webhooks:read", "webhooks:write", "events:write"]


def make_unique_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:12]}"


def make_idempotency_header():
    return {"Idempotency-Key": str(uuid.uuid4())}


@dataclass
class Tenant:
    engine: object
    organization: str
    project: str
    user_id: str
    user: ApiClient  # signed in as the organization's owner
    key: ApiClient = None  # of the policy `default`, with every scope

    @classmethod
    async def create(cls, engine, plan="enterprise", enterprise=None):
        admin = engine.operator
        organization, project, user = make_unique_id("org"), make_unique_id("prj"), make_unique_id("usr")
        await admin.put(
            f"/admin/v1/organizations/{organization}",
            {"name": "Test", "plan": plan, "enterpriseId": enterprise},
        )
        session, *_ = await asyncio.gather(
            engine.sign_in(user),
            admin.put(f"/admin/v1/organizations/{organization}/members/{user}", {"role": "owner"}),
            admin.put(f"/admin/v1/projects/{project}", {"organizationId": organization}),
        )
        tenant = cls(engine, organization, project, user, session)
        tenant.key = await tenant.create_api_key()
        return tenant

    async def create_api_key(self, policy="default", scopes=ALL_SCOPES):
        admin = self.engine.operator
        if policy != "default":
            await admin.put(f"/admin/v1/projects/{self.project}/policies/{policy}", {})
        response = await admin.post(
            "/admin/v1/keys", {"projectId": self.project, "policyId": policy, "scopes": scopes}
        )
        api = self.engine.create_api_client(response["key"])
        api.id = response["id"]
        return api

    async def create_payment_webhook(self, mock_endpoint, api=None, **members):
        body = {"name": "Payments", "url": mock_endpoint.url, **members}
        return await (api or self.key).post(
            "/v1/webhooks", body, headers=make_idempotency_header(), projectId=self.project
        )

    async def create_audit_webhook(self, mock_endpoint, events=("release.create",), **members):
        body = {"url": mock_endpoint.url, "events": events, **members}
        return await self.user.post(f"/v1/organizations/{self.organization}/webhooks", body)

    async def create_message_endpoint(self, mock_endpoint, **members):
        return await self.key.post("/v1/endpoints", {"url": mock_endpoint.url, **members})

    def build_payment(self, payment_id="pay_1", type="created", **members):
        return {"projectId": self.project, "paymentId": payment_id, "type": f"payment.{type}", **members}

    def build_audit_record(self, operation="release.create", **members):
        return {"organizationId": self.organization, "operation": operation, **members}

    def build_message(self, type="invoice.paid", data=None, **members):
        return {"projectId": self.project, "type": type, "data": {} if data is None else data, **members}

    async def wait_for_deliveries(self, endpoint, state=None, count=0):
        """Returns the endpoint's latest deliveries, once at least `count` are in `state`."""
        query = {"endpointId": endpoint["id"], **({"state": state} if state else {})}
        items = []

        async def has_expected_count():
            items[:] = (await self.engine.operator.get("/v1/deliveries", **query))["items"]
            return len(items) >= count

        await wait_until(has_expected_count, interval=0.1)
        return items
