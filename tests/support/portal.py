"""Service keys and portal sessions."""


async def create_service_key(engine, *scopes, **members):
    key = await engine.operator.post("/admin/v1/keys", {"scopes": scopes, "allProjects": True, **members})
    api = engine.create_api_client(key["key"])
    api.id = key["id"]
    return api


async def create_portal(engine, project, issuer=None, **members):
    """Return an API client for a new portal session. Its `url` attribute is the session's one-time link."""
    link = await (issuer or engine.operator).post("/admin/v1/portal-links", {"projectId": project, **members})
    api = engine.create_api_client(link["token"])
    api.url = link["url"]
    return api
