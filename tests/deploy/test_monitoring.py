"""The alert rules and the dashboard."""

import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client import Counter, Gauge, Histogram

from tests.deploy.chart import CHART, filter_by_kind, render_chart
from tests.deploy.tools import ROOT, get_promtool_path, run_command
from tidings.telemetry import metrics

CASES = Path(__file__).with_name("alert-cases.yaml")
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SUFFIXES = {Counter: ["_total"], Gauge: [""], Histogram: ["_bucket", "_count", "_sum"]}
PROMETHEUS_LABELS = {"job", "namespace", "instance", "component", "le"}


def list_rules(spec):
    return [rule for group in spec["groups"] for rule in group["rules"]]


RULES = list_rules(yaml.safe_load((CHART / "files/alerts.yaml").read_text()))


def test_every_metric_and_label_in_use_is_declared():
    declared = {
        metric._name + suffix: set(metric._labelnames)
        for metric in vars(metrics).values()
        for metric_type, suffixes in SUFFIXES.items()
        if isinstance(metric, metric_type)
        for suffix in suffixes
    } | {"up": set()}
    for query in QUERIES + [rule["expr"] for rule in RULES]:
        used = set(re.findall(r"\b(?:tidings_\w+|up)\b", query))
        assert used and used <= declared.keys(), query
        labels = re.findall(r'(\w+)[=!~]+"', query) + ", ".join(re.findall(r"by \((.*?)\)", query)).split(
            ", "
        )
        assert set(filter(None, labels)) <= PROMETHEUS_LABELS.union(*map(declared.get, used)), query


def test_every_alert_has_a_runbook_and_a_case_in_which_it_fires():
    names = [rule["alert"] for rule in RULES]
    assert re.findall(r"^### (\w+)", (ROOT / "docs/how-to/alerts.md").read_text(), re.MULTILINE) == names
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["promql_expr_test"]
    ]
    firing = " ".join(sample["labels"] for check in checks for sample in check["exp_samples"])
    assert set(re.findall(r'alertname="(\w+)"', firing)) == set(names)


def test_the_chart_includes_the_dashboard_and_rules_scoped_to_its_release():
    resources = render_chart("production", "--namespace", "hooks")
    [rules], [dashboard] = filter_by_kind(resources, "PrometheusRule"), filter_by_kind(resources, "ConfigMap")
    assert json.loads(dashboard["data"]["tidings.json"]) == DASHBOARD
    for rule, original in zip(list_rules(rules["spec"]), RULES, strict=True):
        assert rule["expr"].count('namespace="hooks", service="tidings-metrics"') == rule["expr"].count("{")
        assert rule["annotations"] == original["annotations"]


@pytest.mark.slow
def test_each_case_fires_exactly_the_expected_alerts():
    assert "SUCCESS" in run_command(get_promtool_path(), "test", "rules", CASES)


@pytest.mark.slow
def test_prometheus_can_parse_the_dashboards_queries(tmp_path):
    rules = [
        {"record": f"query_{n}", "expr": query.replace("$__rate_interval", "1m").replace("$namespace", ".*")}
        for n, query in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(QUERIES)} rules found" in run_command(
        get_promtool_path(), "check", "rules", tmp_path / "rules.yaml"
    )
