import json

import pytest

from tidings.control.endpoints.importer.service import import_endpoints
from tidings.core.signing import generate_secret
from tidings.runtime import Runtime


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


@pytest.fixture
def import_endpoint(receiver):
    """Return a function that imports one endpoint in-process. Its keyword arguments are record members."""

    async def import_record(tenant, kind="messages", **members):
        engine = tenant.engine
        owner = {"organizationId": tenant.organization} if kind == "audit" else {"projectId": tenant.project}
        defaults = {
            "id": "ep_1",
            "url": f"{receiver.origin}/unused",
            "secret": generate_secret(),
            "enabled": True,
        }
        line = json.dumps({"kind": kind} | owner | defaults | members).encode()
        runtime = Runtime(engine.settings, engine.db, engine.settings.partitions)
        return await import_endpoints(runtime, [(1, line)], apply=True)

    return import_record
