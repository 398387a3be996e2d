"""Jinja resolves filters and macros only when a branch renders, so check every reference statically."""

from types import SimpleNamespace

import pytest
from jinja2 import nodes

from tidings.dashboard.app import _create_renderer

ENVIRONMENT = _create_renderer(SimpleNamespace(brand="Tidings"), "http://localhost", {}).templates


def parse_template(name):
    source, _, _ = ENVIRONMENT.loader.get_source(ENVIRONMENT, name)
    return ENVIRONMENT.parse(source)


@pytest.mark.parametrize("name", ENVIRONMENT.list_templates())
def test_template_uses_only_defined_filters_and_imported_macros(name):
    tree = parse_template(name)
    assert {node.name for node in tree.find_all(nodes.Filter)} - ENVIRONMENT.filters.keys() == set()
    for imported in tree.find_all(nodes.Import):
        defined = {macro.name for macro in parse_template(imported.template.value).find_all(nodes.Macro)}
        used = {
            node.attr
            for node in tree.find_all(nodes.Getattr)
            if isinstance(node.node, nodes.Name) and node.node.name == imported.target
        }
        assert used - defined == set()
