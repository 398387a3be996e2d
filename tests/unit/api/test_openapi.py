"""The OpenAPI document has the form that client generators need."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from tidings.api.openapi import build_document
from tidings.api.role import ROUTES


@pytest.fixture(scope="module")
def document():
    return build_document(ROUTES)


def iterate_objects(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from iterate_objects(child)


def test_every_schema_has_a_readable_name_and_every_reference_resolves(document):
    schemas = document["components"]["schemas"]
    assert [name for name in schemas if not re.fullmatch("[A-Z][A-Za-z0-9]+", name) or "Raw" in name] == []
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) == schemas.keys()
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)


def test_no_schema_has_a_construct_that_generators_mishandle(document):
    for schema in iterate_objects(document):
        if "default" in schema:
            assert "description" in schema["default"]  # only an operation's default response has that key
        if schema.get("type") == "object":
            assert schema.keys() & {"properties", "additionalProperties"}
        if "enum" in schema:
            assert "type" in schema
        assert "(?" not in schema.get("pattern", "")


def test_optional_members_are_optional_and_defaults_are_described(document):
    schemas = document["components"]["schemas"]
    assert schemas["MessageRecord"]["required"] == ["type", "data"]
    assert schemas["NewEndpoint"]["required"] == ["url"]
    assert "`86400`" in schemas["RotateEndpointRequest"]["properties"]["overlapSeconds"]["description"]
    assert not document["paths"]["/v1/endpoints/{id}/rotate"]["post"]["requestBody"]["required"]
    assert document["paths"]["/v1/endpoints"]["post"]["requestBody"]["required"]
    assert "CURSOR_EXPIRED" in schemas["ErrorCode"]["enum"]
