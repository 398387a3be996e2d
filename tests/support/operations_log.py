"""Named operator keys, and the operations log's entries."""

from tests.support.waiting import wait_until


async def create_operator_key(engine, name):
    key = await engine.operator.post("/admin/v1/keys", {"name": name, "scopes": ["operator"]})
    api = engine.create_api_client(key["key"])
    api.id = key["id"]
    return api


async def wait_for_log_entries(engine, count=1, **query):
    """Return the entries that match `query`, oldest first, once there are at least `count`."""

    async def get_entries():
        items = (await engine.operator.get("/admin/v1/log", **query))["items"]
        return len(items) >= count and items[::-1]

    return await wait_until(get_entries, interval=0.1)


def get_target_ids(entry):
    return [target["id"] for target in entry["targets"]]
