"""The tenant that is created in every local installation."""

from tidings.control.auth import principals
from tidings.core.config import format_owner
from tidings.runtime import Runtime
from tidings.storage import config_cache, tenants

ID = "demo"  # the id of the organization, the user, the project and the API key


def get_owners(tenant_id: str) -> dict[str, str]:
    """Return the owner of the tenant's endpoints, by kind."""
    project = format_owner("project", tenant_id)
    return {"payments": project, "audit": format_owner("organization", tenant_id), "messages": project}


OWNERS = get_owners(ID)


async def create_tenant(runtime: Runtime, api_key: str, tenant_id: str = ID) -> None:
    """Create the tenant. Does nothing if the project exists, so that a developer's changes persist."""
    async with config_cache.config_transaction(runtime.pool) as tx:
        if await tenants.get_row(tx, "projects", id=tenant_id):
            return
        await tenants.upsert_row(tx, "organizations", id=tenant_id, name="Demo", plan="enterprise")
        await tenants.upsert_row(
            tx, "members", owner=get_owners(tenant_id)["audit"], user_id=tenant_id, role="owner"
        )
        await tenants.upsert_row(tx, "projects", id=tenant_id, organization_id=tenant_id)
        await tenants.upsert_row(tx, "policies", project_id=tenant_id, id="default")
        await tenants.upsert_row(
            tx,
            "api_keys",
            id=tenant_id,
            token_hash=principals.hash_token(api_key),
            project_id=tenant_id,
            policy_id="default",
            scopes=["webhooks:read", "webhooks:write", "events:write"],
        )
