"""`filter` and `template` in imports, and the lifetime of their stored versions."""

import pytest

from tidings.core import clock
from tidings.core.errors import RequestError
from tidings.storage import option_versions


async def test_an_import_validates_and_stores_both_options(tenant, import_endpoint):
    members = {"filter": {"data": {"id": 9007199254740993}}, "template": {"zz": "{{data}}", "a": "\x00"}}
    await import_endpoint(tenant, **members, format="cloudevents")
    endpoint = await tenant.key.get("/v1/endpoints/ep_1")
    assert {name: endpoint[name] for name in members} == members
    assert list(endpoint["template"]) == ["zz", "a"]
    await import_endpoint(tenant, "audit", filter=None, template="{{.}}")
    for kind, invalid_members, message in [
        ("messages", {"filter": {"metadata": {"a": 1}}}, "`filter.metadata` is not a top-level member"),
        ("audit", {"filter": {"type": "a"}}, "has no `filter`"),
        ("payments", {"template": {}}, "has no `template`"),
    ]:
        with pytest.raises(RequestError, match=message):
            await import_endpoint(tenant, kind, id="ep_2", **invalid_members)


async def test_a_version_is_stored_for_each_change_and_expires_once_replaced(engine, tenant, import_endpoint):
    async def list_versions():
        query = """select template, replaced_at is null from option_versions
            join endpoints on internal_id = endpoint where owner = $1 order by number"""
        return [tuple(row) for row in await engine.db.fetch(query, f"project:{tenant.project}")]

    await import_endpoint(tenant, template=[1])
    await tenant.key.patch("/v1/endpoints/ep_1", {"template": [1], "rateLimit": 1})
    await tenant.key.patch("/v1/endpoints/ep_1", {"template": [2]})
    assert await list_versions() == [("[1]", False), ("[2]", True)]
    await option_versions.delete_replaced_before(engine.db, clock.get_time_ms())
    assert await list_versions() == [("[2]", True)]
    await tenant.key.delete("/v1/endpoints/ep_1")
    assert await list_versions() == [("[2]", False)]
