"""`tidings topics --format iam`: the IAM policy that replaces Kafka's ACLs on Amazon MSK."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tidings.kafka.acls import Acl

# Group 1 is the part of the ARN before the resource type. Group 2 is `<cluster name>/<cluster UUID>`.
_CLUSTER_ARN = re.compile(r"(arn:aws[a-z-]*:kafka:[a-z0-9-]+:[0-9]{12}):cluster/([\w-]+/[\w-]+)", re.ASCII)
_ACTIONS = {
    ("topic", "Describe"): "DescribeTopic",
    ("topic", "Read"): "ReadData",
    ("topic", "Write"): "WriteData",
    ("topic", "DescribeConfigs"): "DescribeTopicDynamicConfiguration",
    ("topic", "Create"): "CreateTopic",
    ("topic", "Alter"): "AlterTopic",
    ("topic", "AlterConfigs"): "AlterTopicDynamicConfiguration",
    ("group", "Describe"): "DescribeGroup",
    ("group", "Read"): "AlterGroup",
}


def is_cluster_arn(text: str) -> bool:
    return bool(_CLUSTER_ARN.fullmatch(text))


def build_iam_policy(acls: Iterable[Acl], cluster_arn: str) -> dict[str, Any]:
    """Return the policy document that grants `acls`. Resources with the same actions share a statement."""
    match = _CLUSTER_ARN.fullmatch(cluster_arn)
    assert match
    # On MSK, unlike on Apache Kafka, an idempotent producer needs a permission on the cluster.
    resources_by_actions = defaultdict[tuple[str, ...], list[str]](list)
    resources_by_actions["Connect", "WriteDataIdempotently"].append(cluster_arn)
    for acl in acls:
        actions = tuple(_ACTIONS[acl.resource, operation] for operation in acl.operations)
        resources_by_actions[actions].append(f"{match[1]}:{acl.resource}/{match[2]}/{acl.name}")
    return {
        "Version": "2012-10-17",
        "Statement": [
            {"Effect": "Allow", "Action": [f"kafka-cluster:{action}" for action in actions], "Resource": arns}
            for actions, arns in resources_by_actions.items()
        ],
    }
