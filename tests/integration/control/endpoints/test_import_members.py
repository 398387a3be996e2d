"""An import accepts the API's member names, and its errors name the member that the record used."""

import pytest

from tidings.core.errors import RequestError


@pytest.mark.parametrize(
    ("members", "expected_types"),
    [
        ({"events": ["*.created"]}, ["*.created"]),
        ({"types": ["invoice.*"]}, ["invoice.*"]),
        ({"events": "*"}, None),
    ],
)
async def test_events_or_types_selects_the_message_types(tenant, import_endpoint, members, expected_types):
    await import_endpoint(tenant, description="Billing", **members)
    endpoint = await tenant.key.get("/v1/endpoints/ep_1")
    assert (endpoint["types"], endpoint["description"]) == (expected_types, "Billing")


async def test_an_error_names_the_member_and_its_valid_values(tenant, import_endpoint):
    for members, expected in (
        ({"kind": "message"}, "`kind` must be one of `payments`, `audit`, `messages`"),
        ({"kind": 7}, "`kind` must be one of"),
        ({"format": "xml"}, "`format` must be one of `svix`"),
        ({"events": []}, "`events` is empty"),
        ({"kind": "audit", "events": []}, "`events` is empty"),
        ({"types": []}, "`types` is empty"),
        ({"events": ["a"], "types": ["b"]}, "`events` or `types`, not both"),
        ({"name": "a", "description": "b"}, "`name` or `description`, not both"),
        ({"kind": "payments", "types": ["a"]}, "has no `types`"),
    ):
        with pytest.raises(RequestError) as error:
            await import_endpoint(tenant, **members)
        assert expected in error.value.message
