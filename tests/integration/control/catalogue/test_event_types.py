"""The event type catalogue: its checks, its listing, and test events with its examples."""

import asyncio
import json
from urllib.parse import quote

import pytest

from tests.support.outcomes import has_valid_signature
from tests.support.tenants import make_unique_id
from tidings.control.catalogue.service import MAX_EVENT_TYPES

SCHEMA = {
    "type": "object",
    "required": ["total"],
    "properties": {"total": {"$ref": "#/$defs/amount"}},
    "$defs": {"amount": {"type": "number", "multipleOf": 0.01}},
}


def get_path(name):
    return f"/admin/v1/event-types/{quote(name, safe='')}"


async def test_an_example_is_listed_and_sent_byte_for_byte_and_the_schema_refuses_no_record(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    name, bare_name, example = make_unique_id("orders/create"), make_unique_id("bare"), b'{"total": 10.10}'
    body = b'{"description": "New", "schema": %b, "example": %b}' % (json.dumps(SCHEMA).encode(), example)
    endpoint, publish_key, *_ = await asyncio.gather(
        tenant.create_message_endpoint(mock_endpoint, types=["other"]),
        tenant.create_api_key(scopes=["events:write"]),
        engine.operator.put(get_path(name), body),
        engine.operator.put(get_path(bare_name), {"description": "Bare"}),
    )
    for api in tenant.key, tenant.user, engine.operator:
        response = await api.call("GET", "/v1/event-types")
        assert example in response.body
        items = {item.pop("name"): item for item in response.json["items"]}
        assert items[name] == {"description": "New", "schema": SCHEMA, "example": {"total": 10.1}}
        assert items[bare_name] == {"description": "Bare", "schema": None, "example": None}
    assert (await publish_key.call("GET", "/v1/event-types")).status_and_code == (403, "SCOPE_REQUIRED")

    test_path = f"/v1/endpoints/{endpoint['id']}/test"
    queued = await tenant.key.post(test_path, {"type": name})
    [request] = await mock_endpoint.wait_for_requests()
    assert (request.id, request.json["type"]) == (queued["eventId"], name)
    assert b'"data":%b' % example in request.body
    assert has_valid_signature(endpoint["secret"], request)
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    assert (await tenant.key.get("/v1/messages"))["items"] == []

    await tenant.key.patch(f"/v1/endpoints/{endpoint['id']}", {"types": [name]})
    await engine.publish("messages", tenant.build_message(name, {"total": "not a number"}))
    await mock_endpoint.wait_for_requests(2)

    await engine.operator.delete(get_path(name))
    assert (await engine.operator.call("DELETE", get_path(name))).status == 404
    for type_name, code in (name, "UNKNOWN_EVENT_TYPE"), (bare_name, "NO_EXAMPLE"):
        assert (await tenant.key.call("POST", test_path, {"type": type_name})).status_and_code == (400, code)
    await engine.operator.delete(get_path(bare_name))


async def test_an_unusable_definition_is_refused_and_nothing_is_fetched(engine, receiver, tmp_path):
    mock_endpoint, name = receiver.create_endpoint(), make_unique_id("refused")
    (schema_file := tmp_path / "schema.json").write_text("{}")
    doubling_definitions = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    exponential_schema = {"$ref": "#/$defs/d0", "$defs": doubling_definitions | {"d60": {"minimum": 0}}}

    async def assert_refused(members, code, expected_text, name=name):
        response = await engine.operator.call("PUT", get_path(name), {"description": "D"} | members)
        assert response.status_and_code == (400, code), members
        assert expected_text in response.json["error"]["message"], members

    await asyncio.gather(
        assert_refused({"schema": SCHEMA, "example": {"total": "ten"}}, "INVALID_EXAMPLE", "at `/total`"),
        assert_refused({"schema": {"type": "money"}}, "INVALID_SCHEMA", "at `/type`"),
        assert_refused({"schema": "{}"}, "INVALID_SCHEMA", "an object or a boolean"),
        assert_refused({"schema": {"$ref": "#/$defs/missing"}}, "INVALID_SCHEMA", "only to itself"),
        assert_refused({"schema": {"$ref": mock_endpoint.url}}, "INVALID_SCHEMA", "only to itself"),
        assert_refused({"schema": {"$ref": schema_file.as_uri()}}, "INVALID_SCHEMA", "only to itself"),
        assert_refused({"schema": {"$schema": mock_endpoint.url}}, "INVALID_SCHEMA", "`schema`"),
        assert_refused({"schema": exponential_schema, "example": 1}, "INVALID_SCHEMA", "time or memory"),
        assert_refused({}, "INVALID_REQUEST", "`name`", name="invoice.*"),
        assert_refused({}, "RESERVED_TYPE", "`name`", name="tidings.other"),
    )
    assert not mock_endpoint.requests
    assert not await engine.db.fetch("select from event_types where name = $1", name)


@pytest.fixture
async def full_catalogue(engine):
    """Fill the catalogue up to its limit, and yield the names that were added."""
    rows = await engine.db.fetch(
        """insert into event_types (name, description)
        select 'filler.' || n, '' from generate_series(1, $1 - (select count(*) from event_types)) n
        returning name""",
        MAX_EVENT_TYPES,
    )
    yield [row["name"] for row in rows]
    await engine.db.execute("delete from event_types where name like 'filler.%'")


async def test_a_full_catalogue_is_paged_by_name_and_accepts_only_replacements(engine, full_catalogue):
    response = await engine.operator.call("PUT", get_path("one.more"), {"description": "D"})
    assert response.status_and_code == (409, "EVENT_TYPE_LIMIT")
    await engine.operator.put(get_path(full_catalogue[0]), {"description": "Replaced"})
    page = await engine.operator.get("/v1/event-types")
    items = page["items"]
    while page["nextCursor"]:
        page = await engine.operator.get("/v1/event-types", cursor=page["nextCursor"])
        items += page["items"]
    descriptions = {item["name"]: item["description"] for item in items}
    assert (len(items), list(descriptions)) == (MAX_EVENT_TYPES, sorted(descriptions))
    assert descriptions[full_catalogue[0]] == "Replaced"
