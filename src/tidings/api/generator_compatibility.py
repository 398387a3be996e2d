"""Rewrites msgspec's JSON Schemas so that OpenAPI generators produce usable clients."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tidings.control.models import Response

type Schema = dict[str, Any]

REFERENCE_PREFIX = "#/components/schemas/"
_JSON_TYPES = {str: "string", int: "integer"}
# Patterns end with this lookahead because Python's `$` also matches before a final newline. It is removed
# from the OpenAPI document, because RE2-based regex engines do not support lookahead.
_PYTHON_ONLY_SUFFIX = r"(?!\n)"


def get_public_name(name: str) -> str:
    """Return a schema's name in the OpenAPI document: `Page_DeliveryView_` becomes `DeliveryPage`."""
    if generic := re.fullmatch(r"([A-Za-z]+)_(\w+)_", name):
        return get_public_name(generic[2]) + generic[1]
    return name.removesuffix("View")


def _iterate_schemas(schema: Schema) -> Iterator[Schema]:
    """Yield `schema` and every schema nested in it."""
    yield schema
    children = [
        *schema.get("properties", {}).values(),
        *map(schema.get, ("items", "additionalProperties", "propertyNames")),
        *(child for keyword in ("anyOf", "oneOf", "prefixItems") for child in schema.get(keyword, ())),
    ]
    for child in children:
        if isinstance(child, dict):
            yield from _iterate_schemas(child)


def _iterate_response_models(model: type[Response] = Response) -> Iterator[type[Response]]:
    for subclass in model.__subclasses__():
        yield subclass
        yield from _iterate_response_models(subclass)


def rewrite_schema(root: Schema) -> None:
    """Rewrite `root` and its nested schemas in place. They still accept the same values."""
    for schema in _iterate_schemas(root):
        if reference := schema.get("$ref"):
            schema["$ref"] = _rename_reference(reference)
        if mapping := schema.get("discriminator", {}).get("mapping"):
            mapping.update({tag: _rename_reference(reference) for tag, reference in mapping.items()})
        if "pattern" in schema:
            schema["pattern"] = schema["pattern"].removesuffix(_PYTHON_ONLY_SUFFIX)
        if len(value_types := {type(value) for value in schema.get("enum", ())}) == 1:
            schema.setdefault("type", _JSON_TYPES[value_types.pop()])
        if schema.get("type") == "object" and "properties" not in schema:
            schema.setdefault("additionalProperties", True)  # otherwise generators emit an empty type
        if "description" not in schema and "description" in (first_variant := schema.get("anyOf", [{}])[0]):
            schema["description"] = first_variant.pop("description")
        # Generators mishandle `default`: they make the member required, or send the default when the caller
        # omits the member.
        if (default := schema.pop("default", None)) is not None:
            schema["description"] = (
                f"{schema.get('description', '')} Default: `{json.dumps(default)}`.".lstrip()
            )


def _rename_reference(reference: str) -> str:
    return REFERENCE_PREFIX + get_public_name(reference.removeprefix(REFERENCE_PREFIX))


def rewrite_components(components: dict[str, Schema]) -> dict[str, Schema]:
    """Rewrite `components` in place, and return them by their public names."""
    for model in _iterate_response_models():
        if (schema := components.get(model.__name__)) and not model.__struct_config__.omit_defaults:
            # These models serialize default values too, so mark each member that has a default as required.
            for name, member in schema["properties"].items():
                if "default" in member:
                    del member["default"]
                    schema["required"].append(name)
    for name, schema in components.items():
        schema["title"] = get_public_name(name)
        rewrite_schema(schema)
    renamed = {schema["title"]: schema for schema in components.values()}
    assert len(renamed) == len(components), "Two schemas have the same public name."
    return renamed
