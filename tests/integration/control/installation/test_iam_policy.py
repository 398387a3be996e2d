"""`tidings topics --format iam`."""

import json

import pytest
from click.testing import CliRunner

from tidings.cli import main
from tidings.kafka.acls import get_required_acls

ACCOUNT = "arn:aws:kafka:eu-west-1:123456789012"
CLUSTER = "events/0a1b2c3d-0000-4000-8000-0a1b2c3d4e5f-2"
CLUSTER_ARN = f"{ACCOUNT}:cluster/{CLUSTER}"


def get_actions_by_resource(*options):
    arguments = ["topics", "--format", "iam", "--cluster-arn", CLUSTER_ARN, *options]
    result = CliRunner().invoke(main, arguments, env={"TIDINGS_TOPIC_PREFIX": "acme"})
    assert result.exit_code == 0, result.output
    return {
        resource: {action.removeprefix("kafka-cluster:") for action in statement["Action"]}
        for statement in json.loads(result.stdout)["Statement"]
        for resource in statement["Resource"]
    }


def test_a_role_gets_the_cluster_actions_and_only_its_own_topic_and_group_actions():
    actions = get_actions_by_resource("--role", "sender")
    assert len(actions) == len(get_required_acls("acme", ["sender"])) + 1
    assert actions[CLUSTER_ARN] == {"Connect", "WriteDataIdempotently"}
    assert actions[f"{ACCOUNT}:topic/{CLUSTER}/acme.attempts"] == {"DescribeTopic", "ReadData", "WriteData"}
    assert actions[f"{ACCOUNT}:topic/{CLUSTER}/acme.payments"] == {"DescribeTopic"}
    assert actions[f"{ACCOUNT}:group/{CLUSTER}/acme.sender"] == {"DescribeGroup", "AlterGroup"}


def test_the_default_policy_covers_the_migration():
    assert get_actions_by_resource()[f"{ACCOUNT}:topic/{CLUSTER}/acme.events"] == {
        *("DescribeTopic", "ReadData", "WriteData", "CreateTopic", "AlterTopic"),
        *("DescribeTopicDynamicConfiguration", "AlterTopicDynamicConfiguration"),
    }


@pytest.mark.parametrize(
    "options",
    [["--format", "iam"], ["--format", "iam", "--cluster-arn", "events"], ["--cluster-arn", CLUSTER_ARN]],
)
def test_the_format_and_a_valid_arn_require_each_other(options):
    result = CliRunner().invoke(main, ["topics", *options])
    assert result.exit_code == 2 and "--cluster-arn" in result.output
