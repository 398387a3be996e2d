"""An edit that is based on an outdated version of an endpoint is rejected."""

import pytest

from tests.support.dashboard import get_section_path


@pytest.mark.parametrize("kind", ["audit", "messages"])
async def test_second_concurrent_edit_conflicts_and_keeps_its_input(tenant, owner_client, receiver, kind):
    create = tenant.create_audit_webhook if kind == "audit" else tenant.create_message_endpoint
    endpoint = await create(receiver.create_endpoint())
    detail_path = f"{get_section_path(tenant, kind)}/endpoints/{endpoint['id']}"
    path, fields = f"{detail_path}/edit", {"url": endpoint["url"], "choice": "all"}
    second_input = fields | {"description": "Second editor", "headers": "X-Token: typed"}
    page = await owner_client.get(path)
    assert (await owner_client.submit(path, **fields, description="First editor")).status == 200

    # A validation error in between must not move the form to the current version.
    page = await owner_client.request(
        "POST", path, data=page.hidden_fields | second_input | {"headers": "no colon"}
    )
    assert page.status == 400
    page = await owner_client.request("POST", path, data=page.hidden_fields | second_input)
    assert (page.status, "changed after you opened" in page.text) == (409, True)
    assert "Second editor" in [field.get("value") for field in page.find_all("input")]
    assert "X-Token: typed" in page.text
    assert "First editor" in (await owner_client.get(detail_path)).text

    page = await owner_client.request("POST", path, data=page.hidden_fields | second_input)
    assert (page.status, "Second editor" in page.text) == (200, True)


@pytest.mark.parametrize("kind", ["audit", "messages"])
async def test_patch_checks_the_version_if_one_is_given(tenant, receiver, kind):
    if kind == "audit":
        api, endpoint = tenant.user, await tenant.create_audit_webhook(receiver.create_endpoint())
        path = f"/v1/organizations/{tenant.organization}/webhooks/{endpoint['id']}"
    else:
        api, endpoint = tenant.key, await tenant.create_message_endpoint(receiver.create_endpoint())
        path = f"/v1/endpoints/{endpoint['id']}"
    assert (await api.patch(path, {"description": "First", "version": 1}))["version"] == 2
    response = await api.call("PATCH", path, {"description": "Second", "version": 1})
    assert response.status_and_code == (409, "VERSION_CONFLICT")
    plan = {"name": "Test", "plan": "free"}  # disabling an audit webhook needs no plan
    await tenant.engine.operator.put(f"/admin/v1/organizations/{tenant.organization}", plan)
    disabled = await api.patch(path, {"enabled": False, "version": 2})
    assert (disabled["description"], disabled["enabled"]) == ("First", False)


async def test_the_form_keeps_types_that_contain_spaces_or_commas(tenant, owner_client, receiver):
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint(), types=["Order Paid", "a,b"])
    path = f"{get_section_path(tenant, 'messages')}/endpoints/{endpoint['id']}/edit"
    [types_value] = [
        field["value"]
        for field in (await owner_client.get(path)).find_all("input")
        if field["name"] == "types"
    ]
    for text, expected in (types_value, ["Order Paid", "a,b"]), ("Order Sent, c.*,", ["Order Sent", "c.*"]):
        await owner_client.submit(path, url=endpoint["url"], types=text)
        assert (await tenant.key.get(f"/v1/endpoints/{endpoint['id']}"))["types"] == expected
