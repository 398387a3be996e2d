"""The chart is consistent with the engine, and rejects invalid values."""

import base64
import json
from collections import defaultdict

import pytest

from tests.deploy.chart import (
    CHART,
    EXAMPLES,
    build_pod_environ,
    filter_by_kind,
    get_example_path,
    get_pod_templates,
    render_chart,
)
from tests.deploy.tools import get_tool_path, run_command
from tidings import __version__, settings
from tidings.control.installation.topics import build_provisioning_plan, build_strimzi_resources
from tidings.kafka.clients import get_group_name
from tidings.kafka.topology import STAGE_TOPICS
from tidings.supervisor import KILL_DELAY_SECONDS, ROLES, get_shutdown_timeout_seconds

SECRETS = defaultdict(
    lambda: defaultdict(lambda: "anything"),
    tidings={
        "database-url": "postgresql://postgres/tidings",
        "master-key": base64.b64encode(bytes(32)).decode(),
        "operator-token": "token",
    },
)


@pytest.fixture(scope="module")
def production():
    return render_chart("production")


def get_variable_names(pod):
    return {variable["name"] for variable in pod["spec"]["containers"][0]["env"]}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_gives_every_role_settings_that_the_engine_accepts(name, tmp_path):
    run_command(get_tool_path("helm"), "lint", "--strict", CHART, "-f", get_example_path(name))
    pods_by_role = get_pod_templates(render_chart(name))
    assert pods_by_role.keys() == {*ROLES, "migrate"}
    for role, pod in pods_by_role.items():
        assert (
            settings.read_settings(build_pod_environ(pod, SECRETS, tmp_path / role)).listen == "0.0.0.0:8080"
        )
        assert pod["spec"]["containers"][0]["image"].endswith(f":{__version__}")
        assert pod["spec"]["enableServiceLinks"] is False


def test_every_setting_in_the_schema_reaches_the_engine_unchanged(tmp_path):
    chart_settings = {
        "topicPrefix": "Acme_hooks",
        "partitions": 6,
        "replication": 2,
        "publicUrl": "https://hooks.example.com",
        "operatorUrl": "https://hooks.internal",
        "frameAncestors": ["https://app.example.com", "https://*.example.org:8443"],
        "brand": 'Pay: "$(HOME)" #1',
        "retentionDays": 7,
        "paymentRetentionDays": 30,
        "auditRetentionDays": 365,
        "messageRetentionDays": 14,
        "logLevel": "debug",
        "egressProxy": "http://proxy:3128",
        "egressExempt": ["a.internal:443", "b.internal:8443"],
        "paymentRetryDelays": [0, 0.5, 2592000],
        "auditRetryDelays": [1],
        "messageRetryDelays": [2, 3],
    }
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert chart_settings.keys() == schema["properties"]["settings"]["properties"].keys()
    pod = get_pod_templates(render_chart(settings=chart_settings, networkPolicy={"enabled": False}))["api"]
    loaded = settings.read_settings(build_pod_environ(pod, SECRETS, tmp_path))
    for name, value in chart_settings.items():
        field = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)
        assert getattr(loaded, field) == (tuple(value) if isinstance(value, list) else value)


def test_a_pod_gets_only_the_secrets_that_its_role_uses(production):
    def get_roles_with(variable):
        return {
            role for role, pod in get_pod_templates(production).items() if variable in get_variable_names(pod)
        }

    assert get_roles_with("TIDINGS_MASTER_KEY") == {"api", "sender", "migrate"}
    assert get_roles_with("TIDINGS_OPERATOR_TOKEN") == {"api"}


def test_only_the_roles_that_decode_sources_get_the_schema_registry(tmp_path):
    url = "https://user:password@registry:8081"
    resources = render_chart(
        schemaRegistry={"urlSecret": {"name": "registry"}, "caSecret": {"name": "registry"}},
        networkPolicy={"extraEgress": [{"ports": [{"port": 8081}]}]},
    )
    secrets = SECRETS | {"registry": {"url": url, "ca.crt": "certificate"}}
    for role, pod in get_pod_templates(resources).items():
        loaded = settings.read_settings(build_pod_environ(pod, secrets, tmp_path / role))
        expected = (url, True) if role in ("api", "sequencer") else (None, False)
        assert (loaded.schema_registry_url, bool(loaded.schema_registry_ca_file)) == expected


def test_the_grace_period_exceeds_the_shutdown_timeout(production):
    for role in ROLES:
        spec = get_pod_templates(production)[role]["spec"]
        hooks = spec["containers"][0].get("lifecycle")
        pre_stop_seconds = hooks["preStop"]["sleep"]["seconds"] if hooks else 0
        shutdown_seconds = get_shutdown_timeout_seconds(role) + KILL_DELAY_SECONDS
        assert spec["terminationGracePeriodSeconds"] > pre_stop_seconds + shutdown_seconds


def test_keda_watches_each_stages_group_and_owns_its_replicas(tmp_path):
    resources = render_chart("production", settings={"topicPrefix": "acme", "partitions": 12})
    config = settings.read_settings(
        build_pod_environ(get_pod_templates(resources)["sender"], SECRETS, tmp_path)
    )
    workloads = {
        (resource["kind"], resource["metadata"]["name"]): resource["spec"]
        for resource in resources
        if "spec" in resource
    }
    scalers = [resource["spec"] for resource in filter_by_kind(resources, "ScaledObject")]
    groups = {scaler["triggers"][0]["metadata"]["consumerGroup"] for scaler in scalers}
    assert groups == {get_group_name(config, stage) for stage in STAGE_TOPICS}
    for scaler in scalers:
        assert 1 <= scaler["minReplicaCount"] <= scaler["maxReplicaCount"] <= 12
        assert "replicas" not in workloads[scaler["scaleTargetRef"]["kind"], scaler["scaleTargetRef"]["name"]]


@pytest.mark.parametrize(
    ("prefix", "replicas", "base", "user", "login"),
    [
        ("tidings", 3, "strimzi", "tidings-kafka", "tls"),
        ("Acme_", 2, "production", "tidings", "scram-sha-512"),
    ],
)
def test_strimzis_resources_are_those_of_the_topology(prefix, replicas, base, user, login):
    source_topics = ["orders", "1e3"]
    resources = render_chart(
        base,
        strimzi={"enabled": True, "cluster": "main", "sourceTopics": source_topics},
        settings={"topicPrefix": prefix, "partitions": 12, "replication": replicas},
    )
    roles = (*ROLES, "migrate", "operator")
    planned = build_provisioning_plan(
        prefix=prefix, partitions=12, replicas=replicas, user=user, roles=roles, source_topics=source_topics
    )

    def summarize_resources(manifests):
        return {
            (resource["apiVersion"], resource["kind"], resource["metadata"]["name"]): (
                resource["metadata"]["labels"]["strimzi.io/cluster"],
                resource["spec"],
            )
            for resource in filter_by_kind(manifests, "KafkaTopic", "KafkaUser")
        }

    failure_message = "Regenerate files/topics.json with the command in templates/strimzi.yaml."
    assert summarize_resources(resources) == summarize_resources(
        build_strimzi_resources(planned, "main", login)
    ), failure_message
    for topic in filter_by_kind(resources, "KafkaTopic"):
        assert topic["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}


def test_migration_is_a_hook_except_before_strimzi_has_created_the_user():
    def get_migration_hook(*arguments):
        [job] = filter_by_kind(render_chart(*arguments), "Job")
        return job["metadata"].get("annotations", {}).get("helm.sh/hook")

    assert (
        get_migration_hook("minimal")
        == get_migration_hook("strimzi", "--is-upgrade")
        == "pre-install,pre-upgrade"
    )
    assert get_migration_hook("strimzi") is None


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"kafka": {"brokers": []}}, "brokers"),
        ({"kafka": {"brokers": ["kafka"]}}, "brokers"),
        ({"settings": {"retentionDay": 7}}, "retentionDay"),
        ({"roles": {"senders": {"replicas": 1}}}, "senders"),
        ({"roles": {"sender": {"replicas": 25}}}, "settings.partitions"),
        ({"kafka": {"securityProtocol": "SASL_SSL"}}, "kafka.username"),
        ({"kafka": {"username": "tidings"}}, "kafka.securityProtocol"),
        ({"kafka": {"caSecret": {"name": "ca"}}}, "kafka.securityProtocol"),
        ({"schemaRegistry": {"caSecret": {"name": "ca"}}}, "schemaRegistry.urlSecret"),
        ({"schemaRegistry": {"urlSecret": {"name": "registry"}}}, "networkPolicy.extraEgress"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"listen": {"publicPort": 8080}}, "listen.publicPort must differ from listen.port"),
        ({"service": {"port": 8081}}, "listen.publicPort must differ from service.port"),
        ({"exposeOperator": True, "settings": {"operatorUrl": "https://a.example"}}, "settings.operatorUrl"),
        ({"settings": {"egressProxy": "http://proxy:3128"}}, "networkPolicy.senderEgress"),
        ({"monitoring": {"prometheusRule": {"enabled": True}}}, "monitoring.serviceMonitor"),
    ],
)
def test_invalid_values_are_rejected_with_their_name(values, expected_error):
    with pytest.raises(AssertionError, match=expected_error):
        render_chart(**values)
