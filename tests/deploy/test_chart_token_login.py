"""The chart's values for OAUTHBEARER and AWS_MSK_IAM."""

from collections import defaultdict

import pytest

from tests.deploy.chart import build_pod_environ, filter_by_kind, get_pod_templates, render_chart
from tidings import settings
from tidings.core.kafka_login import parse_extensions

SECRETS = defaultdict(lambda: defaultdict(lambda: "secret"), tidings=defaultdict(str))
SECRETS["tidings"]["database-url"] = "postgresql://postgres/tidings"
EGRESS_RULE = {"ports": [{"port": 443}], "to": [{"ipBlock": {"cidr": "10.1.2.3/32"}}]}
SASL = {"brokers": ["kafka.example.com:9093"], "securityProtocol": "SASL_SSL"}
EXTENSIONS = {"logicalCluster": "lkc-1", "identityPoolId": "pool-1,pool-2"}
OAUTH = SASL | {
    "saslMechanism": "OAUTHBEARER",
    "username": "client",
    "passwordSecret": {"name": "oauth"},
    "oauth": {"tokenUrl": "https://login.example.com/token", "scope": "a b", "extensions": EXTENSIONS},
}
MSK_IAM = SASL | {"saslMechanism": "AWS_MSK_IAM", "awsRegion": "eu-west-1"}


def render_login(kafka, directory):
    """Returns each pod's environment, and KEDA's authentication spec and Kafka trigger."""
    resources = render_chart(
        kafka=kafka, keda={"enabled": True}, networkPolicy={"extraEgress": [EGRESS_RULE]}
    )
    policies = [policy["spec"].get("egress", []) for policy in filter_by_kind(resources, "NetworkPolicy")]
    assert sum(EGRESS_RULE in rules for rules in policies) == 2  # every pod's policy, and the hook's
    [authentication] = filter_by_kind(resources, "TriggerAuthentication")
    trigger = filter_by_kind(resources, "ScaledObject")[0]["spec"]["triggers"][0]
    assert trigger["authenticationRef"]["name"] == authentication["metadata"]["name"]
    pods = get_pod_templates(resources)
    environs = [build_pod_environ(pod, SECRETS, directory / role) for role, pod in pods.items()]
    return environs, authentication["spec"], trigger["metadata"]


def test_the_oauth_values_reach_every_pod_and_keda(tmp_path):
    environs, authentication, trigger = render_login(OAUTH, tmp_path)
    for environ in environs:
        loaded = settings.read_settings(environ)
        assert (loaded.kafka_oauth_scope, loaded.kafka_password) == ("a b", "secret")
        assert parse_extensions(loaded.kafka_oauth_extensions) == EXTENSIONS
    parameters = {item["parameter"]: environs[0][item["name"]] for item in authentication["env"]}
    assert parameters.keys() == {"username", "oauthTokenEndpointUri", "scopes", "oauthExtensions"}
    assert parameters["oauthTokenEndpointUri"] == OAUTH["oauth"]["tokenUrl"]
    assert trigger["sasl"] == "oauthbearer"


def test_the_msk_values_reach_every_pod_and_keda(tmp_path):
    environs, authentication, trigger = render_login(MSK_IAM, tmp_path)
    for environ in environs:
        assert settings.read_settings(environ).kafka_sasl_mechanism == "AWS_MSK_IAM"
        assert environ["AWS_REGION"] == "eu-west-1"
    assert authentication == {"podIdentity": {"provider": "aws"}}
    expected = {"sasl": "oauthbearer", "saslTokenProvider": "aws_msk_iam", "awsRegion": "eu-west-1"}
    assert trigger.items() >= expected.items()


@pytest.mark.parametrize(
    ("kafka", "expected_error"),
    [
        (OAUTH, "networkPolicy.extraEgress"),
        (MSK_IAM, "networkPolicy.extraEgress"),
        (OAUTH | {"oauth": {}}, "kafka.oauth.tokenUrl"),
        (OAUTH | {"saslMechanism": "PLAIN"}, "kafka.oauth needs"),
        (MSK_IAM | {"awsRegion": ""}, "kafka.awsRegion"),
        (MSK_IAM | {"username": "user"}, "takes no kafka.username"),
        ({"awsRegion": "eu-west-1"}, "kafka.awsRegion needs"),
    ],
)
def test_an_incomplete_login_is_rejected_with_its_name(kafka, expected_error):
    with pytest.raises(AssertionError, match=expected_error):
        render_chart(kafka=kafka)
