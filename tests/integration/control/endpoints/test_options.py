"""Every option that `EndpointOptions` declares is available in every interface."""

import json
from typing import get_args

import pytest

from tests.support.dashboard import DashboardClient, create_sign_in_link, get_section_path
from tidings.api.schema_export import build_documents
from tidings.control.endpoints.importer.record import RULES_BY_KIND
from tidings.core.endpoint_options import OPTION_FIELDS, FormatName, list_options
from tidings.kinds.messages.kind import MESSAGES


@pytest.mark.parametrize("kind", RULES_BY_KIND)
async def test_a_kind_has_exactly_its_options_in_openapi_and_the_dashboard_form(engine, tenant, kind):
    rules, expected = RULES_BY_KIND[kind], list_options(kind)
    schemas = build_documents()["openapi.json"]["components"]["schemas"]
    models = [rules.create_model, rules.edit_model, rules.view_model, rules.view_with_secret_model]
    for model in models:
        members = schemas[model.__name__]["properties"]
        assert [option for option in OPTION_FIELDS.values() if option.wire_name in members] == expected, model

    client = DashboardClient(engine)
    async with client.http:
        await client.get(await create_sign_in_link(engine, tenant.user_id))
        form = await client.get(f"{get_section_path(tenant, kind)}/new")
    assert form.status == 200
    # An option with members has a field for each, named `option.member`.
    field_names = {attributes.get("name", "").partition(".")[0] for _, attributes in form.tags}
    assert [option for option in OPTION_FIELDS.values() if option.name in field_names] == expected


def test_the_import_schema_has_every_option():
    members = build_documents()["endpoint-import.json"]["$defs"]["ImportedEndpoint"]["properties"]
    assert {option.wire_name for option in OPTION_FIELDS.values()} <= members.keys()


def test_every_format_name_has_an_implementation():
    assert set(get_args(FormatName)) == set(MESSAGES.formats)


async def test_editing_one_option_keeps_the_others_and_is_audited_by_name(
    engine, tenant, receiver, import_endpoint
):
    await import_endpoint(tenant, rateLimit=2.5, format="svix")
    audit_receiver = receiver.create_endpoint()
    await tenant.create_audit_webhook(audit_receiver, events=["webhook_endpoint.update"])
    endpoint = await tenant.key.patch("/v1/endpoints/ep_1", {"rateLimit": None})
    assert (endpoint["rateLimit"], endpoint["format"]) == (None, "svix")
    [audit_request] = await audit_receiver.wait_for_requests(1)
    assert b'"changed":["rate_limit"]' in audit_request.body
    query = "select options from endpoints where owner = $1"
    assert json.loads(await engine.db.fetchval(query, f"project:{tenant.project}")) == {"format": "svix"}
