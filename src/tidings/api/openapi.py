"""Builds the OpenAPI document from the routes' type annotations."""

import re
from collections.abc import Sequence
from typing import Any, get_args

import msgspec

from tidings import __version__
from tidings.api.generator_compatibility import REFERENCE_PREFIX, Schema, rewrite_components, rewrite_schema
from tidings.api.router import Route
from tidings.control.idempotency import MAX_KEY_LENGTH
from tidings.core.error_codes import ErrorCode, ErrorResponse


def _describe_json_content(schema: object) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def _collect_types(route: Route) -> dict[str, Any]:
    """Return the route's types, keyed by `response`, `body`, or `?name` for a query parameter."""
    types = {
        "response": route.response_type or route.type_hints["return"],
        "body": route.request_type or route.type_hints.get("body"),
    }
    if query := route.type_hints.get("query"):
        types |= {f"?{field.encode_name}": field.type for field in msgspec.structs.fields(query)}
    return {name: type_ for name, type_ in types.items() if type_ is not None}


def _describe_idempotency_key(route: Route) -> dict[str, Any]:
    is_required = route.requires_uuid_key
    return {
        "name": "Idempotency-Key",
        "in": "header",
        "description": "A repeated request with the same key creates nothing new.",
        "required": is_required,
        "schema": {"type": "string"} | ({"format": "uuid"} if is_required else {"maxLength": MAX_KEY_LENGTH}),
    }


def _describe_operation(route: Route, schemas: dict[str, Any], error_schema: object) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in route.path_parameters
    ]
    for field in msgspec.structs.fields(route.type_hints["query"]) if "query" in route.type_hints else ():
        schema = schemas[f"?{field.encode_name}"]
        description = schema.pop("description", None)
        [schema, *_] = [variant for variant in schema.get("anyOf", [schema]) if variant != {"type": "null"}]
        parameters.append(
            {"name": field.encode_name, "in": "query", "required": field.required, "schema": schema}
            | ({"description": description} if description else {})
        )
    if route.accepts_idempotency_key:
        parameters.append(_describe_idempotency_key(route))
    success = {} if route.status == 204 else _describe_json_content(schemas["response"])
    return {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", route.path)]),
        "summary": route.summary,
        "tags": [route.tag],
        "parameters": parameters,
        **(
            {"requestBody": {"required": _is_body_required(route), **_describe_json_content(schemas["body"])}}
            if "body" in schemas
            else {}
        ),
        "responses": {
            str(route.status): {"description": "Success.", **success},
            "default": {
                "description": "The request was rejected, or the service is unavailable.",
                **_describe_json_content(error_schema),
            },
        },
    }


def _describe_public_route(summary: str) -> dict[str, Any]:
    return {"get": {"summary": summary, "security": [], "responses": {"default": {"description": summary}}}}


def _correct_components(components: dict[str, Schema]) -> None:
    """Update `components` in place with details that the type annotations do not express."""
    components["ErrorCode"] = {
        "title": "ErrorCode",
        "description": "The stable cause of an error. A later release may add codes.",
        "type": "string",
        "enum": list(get_args(ErrorCode)),
    }
    components["ErrorDetail"]["properties"]["code"] = {"$ref": f"{REFERENCE_PREFIX}ErrorCode"}
    components["PaymentData"]["additionalProperties"] = True
    for name in "MessageRecord", "PaymentRecord":
        components[name]["required"].remove("projectId")
        components[name]["properties"]["projectId"]["description"] += " Default: the API key's project."


def _is_body_required(route: Route) -> bool:
    """Return False if the body has no required member. An empty body is read as `{}`."""
    body_type = route.type_hints["body"]
    is_struct = isinstance(body_type, type) and issubclass(body_type, msgspec.Struct)
    return not is_struct or any(field.required for field in msgspec.structs.fields(body_type))


def build_document(routes: Sequence[Route], *, include_probes: bool = True) -> dict[str, Any]:
    types_by_route = [_collect_types(route) for route in routes]
    (error_schema, *schemas), components = msgspec.json.schema_components(
        [ErrorResponse, *(type_ for route_types in types_by_route for type_ in route_types.values())],
        ref_template=REFERENCE_PREFIX + "{name}",
    )
    components = rewrite_components(components)
    _correct_components(components)
    for schema in schemas:
        rewrite_schema(schema)
    remaining_schemas = iter(schemas)
    paths = dict[str, dict[str, Any]]()
    for route, route_types in zip(routes, types_by_route, strict=True):
        route_schemas = {name: next(remaining_schemas) for name in route_types}
        paths.setdefault(route.path, {})[route.method.lower()] = _describe_operation(
            route, route_schemas, error_schema
        )
    probe_paths = {
        "/healthz": _describe_public_route("Liveness probe. Returns 503 if a role has stalled."),
        "/readyz": _describe_public_route(
            "Readiness probe. Returns 503 if a role has stalled, is starting, or cannot reach a dependency."
        ),
        "/metrics": _describe_public_route("Prometheus metrics."),
    }
    if include_probes:
        paths |= probe_paths
    paths["/openapi.json"] = _describe_public_route("This document.")
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tidings", "version": __version__},
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }
