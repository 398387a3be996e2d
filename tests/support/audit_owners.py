"""An organization or an enterprise, with a signed-in owner who manages its audit webhooks."""

import asyncio
from dataclasses import dataclass

from tests.support.http import ApiClient
from tests.support.tenants import make_unique_id
from tests.support.waiting import wait_until

OWNER_TYPES = ["organization", "enterprise"]


@dataclass
class AuditOwner:
    engine: object
    owner_type: str
    id: str
    user_id: str
    user: ApiClient

    @classmethod
    async def create(cls, engine, owner_type="organization", **fields):
        user_id = make_unique_id("usr")
        owner = cls(engine, owner_type, make_unique_id(owner_type), user_id, await engine.sign_in(user_id))
        await owner.register(**({"plan": "enterprise"} if owner_type == "organization" else {}) | fields)
        await owner.assign_role(user_id, "owner")
        return owner

    @property
    def base_path(self):
        return f"/v1/{self.owner_type}s/{self.id}"

    def get_path(self, webhook=None, action=None):
        return "/".join(filter(None, [self.base_path, "webhooks", webhook and webhook["id"], action]))

    async def register(self, **fields):
        await self.engine.operator.put(f"/admin{self.base_path}", {"name": "Test", **fields})

    async def assign_role(self, user_id, role):
        await self.engine.operator.put(f"/admin{self.base_path}/members/{user_id}", {"role": role})

    async def create_webhook(self, mock_endpoint, events=None, **members):
        events = events or ["app.create"]
        return await self.user.post(self.get_path(), {"url": mock_endpoint.url, "events": events, **members})

    async def update_webhook(self, webhook, **members):
        return await self.user.patch(self.get_path(webhook), members)

    async def send_test_event(self, webhook):
        return await self.user.post(self.get_path(webhook, "test"))

    async def wait_for_webhook(self, webhook, **expected):
        """Return the list entry of `webhook` once it has the `expected` members."""

        async def find_matching_entry():
            entries = (await self.user.get(self.get_path()))["endpoints"]
            [entry] = [entry for entry in entries if entry["id"] == webhook["id"]]
            return expected.items() <= entry.items() and entry

        return await wait_until(find_matching_entry, interval=0.1)

    def build_record(self, operation="app.create", **members):
        return {f"{self.owner_type}Id": self.id, "operation": operation, **members}

    async def publish(self, *operations, **members):
        await self.engine.publish(
            "audit", *(self.build_record(operation, **members) for operation in operations)
        )

    async def wait_for_audit_log(self, count, **query):
        """Return the first page of the audit log once it has at least `count` events."""

        async def get_items_if_complete():
            items = (await self.user.get(f"{self.base_path}/audit-log", **query))["items"]
            return len(items) >= count and items

        return await wait_until(get_items_if_complete, interval=0.1)


async def create_enterprise_with_organization(engine, plan="enterprise"):
    enterprise = await AuditOwner.create(engine, "enterprise")
    return enterprise, await AuditOwner.create(engine, plan=plan, enterpriseId=enterprise.id)


async def create_owners(engine, count):
    return await asyncio.gather(*(AuditOwner.create(engine) for _ in range(count)))


def get_operations(events):
    return sorted(event["api"]["operation"] for event in events)


def get_received_operations(mock_endpoint):
    return get_operations(request.json for request in mock_endpoint.requests)
