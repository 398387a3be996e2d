"""Routing of audit events: the candidate endpoints, and the reasons for skipping an endpoint."""

from collections.abc import Iterator

from tidings.core.activation import MAX_PRODUCER_LAG_MS, is_published_before
from tidings.core.config import Config, Endpoint, Operation, format_owner, split_owner
from tidings.core.events import Event
from tidings.kinds.audit import catalogue
from tidings.kinds.audit.record import NAME


def find_candidate_endpoints(event: Event, config: Config) -> Iterator[Endpoint]:
    yield from config.get_owner_endpoints(NAME, event.owner)
    operation = catalogue.find_operation(event.type, config)
    if operation and (enterprise := _get_enterprise_owner(event, operation, config)):
        yield from config.get_owner_endpoints(NAME, enterprise)


def get_timing_skip_reason(event: Event, endpoint: Endpoint) -> str | None:
    if is_published_before(event, endpoint, endpoint.enabled_at):
        return "before_enabled"
    # The event was published after the endpoint was enabled. If `log_append_time` still precedes
    # `enabled_at`, then PostgreSQL's clock is ahead of the broker's, and the `while_disabled` check below is
    # unreliable. So deliver the event if it was published within MAX_PRODUCER_LAG_MS of its `created_at`.
    if (
        event.log_append_time < endpoint.enabled_at
        and 0 <= event.log_append_time - event.created_at <= MAX_PRODUCER_LAG_MS
    ):
        return None
    # A producer can publish late, so skip an event that was created while the endpoint was disabled.
    if endpoint.disabled_at is not None and endpoint.disabled_at <= event.created_at < endpoint.enabled_at:
        return "while_disabled"
    return None


def get_filter_skip_reason(event: Event, endpoint: Endpoint, config: Config) -> str | None:
    if event.endpoint is not None:  # a test event needs no subscription
        return _get_plan_skip_reason(endpoint, config)
    operation = catalogue.find_operation(event.type, config)
    if operation is None:
        return "unknown_operation"
    if catalogue.is_scheduled_change(event.type, scheduled=event.scheduled):
        return "scheduled_change"
    if not _is_in_scope(event, operation, endpoint, config):
        return "out_of_scope"
    if reason := _get_plan_skip_reason(endpoint, config):
        return reason
    if not operation.business and catalogue.get_plan(endpoint.owner, config) == "business":
        return "not_on_plan"
    return None if endpoint.types is None or event.type in endpoint.types else "not_subscribed"


def _get_plan_skip_reason(endpoint: Endpoint, config: Config) -> str | None:
    """Return the reason why the owner's plan blocks every delivery to `endpoint`, or None."""
    if not catalogue.has_webhooks(catalogue.get_plan(endpoint.owner, config)):
        return "plan_without_webhooks"
    return "events_off_plan" if catalogue.list_operations_not_on_plan(endpoint, config) else None


def _is_in_scope(event: Event, operation: Operation, endpoint: Endpoint, config: Config) -> bool:
    if endpoint.owner != event.owner:  # the organization may have left the enterprise after fan-out
        return endpoint.owner == _get_enterprise_owner(event, operation, config)
    return split_owner(event.owner)[0] == "organization" or catalogue.is_in_enterprise_log(operation)


def _get_enterprise_owner(event: Event, operation: Operation, config: Config) -> str | None:
    """Return the enterprise of the organization that owns `event`, if `operation` has enterprise scope."""
    owner_type, owner_id = split_owner(event.owner)
    organization = config.organizations.get(owner_id) if owner_type == "organization" else None
    if operation.enterprise_scope and organization and organization.enterprise_id:
        return format_owner("enterprise", organization.enterprise_id)
    return None
