"""Which peers reach each role's port, and which broker addresses KEDA gets."""

import pytest

from tests.deploy.chart import filter_by_kind, get_pod_templates, render_chart
from tidings.supervisor import ROLES

ANY_PEER = "any peer"
ALL_NAMESPACES = {"namespaceSelector": {}}
GATEWAY = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "gateway"}}}
PROMETHEUS = {"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "prometheus"}}}


def matches_selector(selector, labels):
    return selector["matchLabels"].items() <= labels.items() and all(
        (labels.get(expression["key"]) in expression["values"]) == (expression["operator"] == "In")
        for expression in selector.get("matchExpressions", ())
    )


def get_allowed_peers(resources, role, port="http"):
    """Network policies are additive: a pod accepts the peers of every policy that selects it."""
    labels = get_pod_templates(resources)[role]["metadata"]["labels"]
    policies = [
        policy["spec"]
        for policy in filter_by_kind(resources, "NetworkPolicy")
        if "Ingress" in policy["spec"]["policyTypes"]
        and matches_selector(policy["spec"]["podSelector"], labels)
    ]
    assert policies, f"no policy isolates {role}"
    rules = [
        rule for policy in policies for rule in policy.get("ingress", ()) if {"port": port} in rule["ports"]
    ]
    return [peer for rule in rules for peer in rule.get("from") or [ANY_PEER]]


def test_only_api_from_reaches_the_api_while_other_roles_can_still_be_scraped():
    resources = render_chart(networkPolicy={"apiFrom": [GATEWAY]})

    for role in ROLES:
        assert get_allowed_peers(resources, role) == [GATEWAY if role == "api" else ALL_NAMESPACES]


@pytest.mark.parametrize(
    ("metrics_from", "expected_peers"),
    [
        ([], [GATEWAY]),
        ([PROMETHEUS, ALL_NAMESPACES], [GATEWAY, PROMETHEUS]),
        ([{"namespaceSelector": {"matchLabels": {}}, "podSelector": {}}], [GATEWAY]),
        ([{"ipBlock": {"cidr": "0.0.0.0/0"}}, {"ipBlock": {"cidr": "::/0"}}], [GATEWAY]),
    ],
)
def test_a_metrics_peer_reaches_a_restricted_api_only_if_it_is_specific(metrics_from, expected_peers):
    resources = render_chart(networkPolicy={"apiFrom": [GATEWAY], "metricsFrom": metrics_from})

    assert get_allowed_peers(resources, "api") == expected_peers
    assert get_allowed_peers(resources, "api", "public") == [GATEWAY]
    assert get_allowed_peers(resources, "sender") == metrics_from


def test_the_api_accepts_any_peer_by_default():
    resources = render_chart()

    for port in "http", "public":
        assert ANY_PEER in get_allowed_peers(resources, "api", port)


def get_keda_brokers(base="minimal", *, brokers, **keda):
    resources = render_chart(
        base, "--namespace=hooks", kafka={"brokers": brokers}, keda={"enabled": True, **keda}
    )
    [servers] = {
        scaler["spec"]["triggers"][0]["metadata"]["bootstrapServers"]
        for scaler in filter_by_kind(resources, "ScaledObject")
    }
    return servers.split(",")


@pytest.mark.parametrize("host", ["kafka", "kafka.svc", "kafka-0.kafka-headless", "localhost", "127.0.0.1"])
def test_keda_is_refused_a_broker_that_is_unreachable_from_another_namespace(host):
    with pytest.raises(AssertionError, match=f"KEDA runs in another namespace.*{host}:9092.*keda.brokers"):
        get_keda_brokers(brokers=["kafka.example.com:9092", f"{host}:9092"])


def test_keda_gets_qualified_names_and_addresses_unchanged():
    hosts = [
        "kafka.hooks",
        "kafka.hooks.svc",
        "kafka-0.brokers.hooks",
        "b-1.example.com",
        "10.0.0.7",
        "[fd00::7]",
    ]
    brokers = [f"{host}:9092" for host in hosts]

    assert get_keda_brokers(brokers=brokers) == brokers


def test_keda_gets_the_qualified_name_of_a_strimzi_service():
    brokers = get_keda_brokers("strimzi", brokers=["main-kafka-bootstrap:9093"])

    assert brokers == ["main-kafka-bootstrap.hooks.svc:9093"]


def test_keda_brokers_overrides_kafka_brokers():
    keda = {"enabled": True, "brokers": ["kafka-0.internal:9094"]}
    [scaler, *_] = filter_by_kind(render_chart(kafka={"brokers": ["kafka:9092"]}, keda=keda), "ScaledObject")

    assert scaler["spec"]["triggers"][0]["metadata"]["bootstrapServers"] == "kafka-0.internal:9094"
