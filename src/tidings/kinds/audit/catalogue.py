"""The catalogue of audit operations, with the logs and the plans that include each operation."""

import tomllib
from importlib.resources import files

from tidings.core.config import Config, Endpoint, Operation, format_owner, split_owner

_ACTIVITY_IDS_BY_GROUP: dict[str, dict[str, int]] = tomllib.loads(
    files("tidings.kinds.audit").joinpath("catalogue.toml").read_text(encoding="utf-8")
)

OPERATIONS_ORGANIZATION_ID = "tidings.operations"
OPERATIONS_LOG_OWNER = format_owner("organization", OPERATIONS_ORGANIZATION_ID)

# The operator's actions. They appear only in the audit log of OPERATIONS_LOG_OWNER.
_OPERATOR_OPERATIONS = {
    name: Operation(name, activity_id, business=False, enterprise_scope=False)
    for name, activity_id in _ACTIVITY_IDS_BY_GROUP["operations"].items()
}
BUILT_IN_OPERATIONS = {
    name: Operation(name, activity_id, group == "business", group in {"shared", "enterprise"})
    for group, activities in _ACTIVITY_IDS_BY_GROUP.items()
    for name, activity_id in activities.items()
    if name not in _OPERATOR_OPERATIONS
}

_ALWAYS_SCHEDULED = {"patch.rollout_update"}
_SOMETIMES_SCHEDULED = {"patch.promote", "patch.channel_update", "patch.rollforward", "patch_approval.cancel"}


def find_operation(name: str, config: Config) -> Operation | None:
    return config.operations.get(name) or BUILT_IN_OPERATIONS.get(name) or _OPERATOR_OPERATIONS.get(name)


def get_operations(config: Config) -> dict[str, Operation]:
    return BUILT_IN_OPERATIONS | config.operations


def is_scheduled_change(name: str, *, scheduled: bool) -> bool:
    """Return True if the operation `name` is a scheduled change, which is logged but never delivered."""
    return name in _ALWAYS_SCHEDULED or (scheduled and name in _SOMETIMES_SCHEDULED)


def get_plan(owner: str, config: Config) -> str | None:
    """Return the plan of `owner`, or None for an unknown organization.

    The plan of an enterprise is always `enterprise`.
    """
    owner_type, owner_id = split_owner(owner)
    if owner_type == "enterprise":
        return "enterprise"
    organization = config.organizations.get(owner_id)
    return organization.plan if organization else None


def has_webhooks(plan: str | None) -> bool:
    return plan in {"business", "enterprise"}


def list_enterprise_scope_operations(config: Config) -> list[str]:
    """Return the organization operations that also appear in the enterprise's log."""
    return sorted(name for name, operation in get_operations(config).items() if operation.enterprise_scope)


def is_in_enterprise_log(operation: Operation) -> bool:
    """Return True if `operation` can appear in an enterprise's log, directly or from an organization."""
    return operation.enterprise_scope or operation.name in _ACTIVITY_IDS_BY_GROUP["either"]


def list_available_operations(owner: str, config: Config) -> list[str]:
    """Return the operations that `owner` can subscribe to. A subscription to all events stores this list."""
    plan = get_plan(owner, config)
    known_operations = get_operations(config).values()
    if split_owner(owner)[0] == "enterprise":
        names = {operation.name for operation in known_operations if is_in_enterprise_log(operation)}
    elif plan == "enterprise":
        names = {operation.name for operation in known_operations} - _ACTIVITY_IDS_BY_GROUP[
            "enterprise"
        ].keys()
        if owner == OPERATIONS_LOG_OWNER:
            names |= _OPERATOR_OPERATIONS.keys()
    else:
        names = {
            operation.name for operation in known_operations if operation.business and has_webhooks(plan)
        }
    return sorted(names - _ALWAYS_SCHEDULED)


def list_operations_not_on_plan(endpoint: Endpoint, config: Config) -> list[str]:
    """Return the operations in `endpoint.types` that the Business plan excludes.

    The result is empty unless `endpoint.owner` has the Business plan. An unknown operation counts as
    excluded. If the result is not empty, every delivery to `endpoint` is skipped.
    """
    if get_plan(endpoint.owner, config) != "business":
        return []
    return sorted(
        name
        for name in endpoint.types or ()
        if not ((operation := find_operation(name, config)) and operation.business)
    )
