"""Builds the API fields that report an endpoint's health and why its deliveries are on hold."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from tidings.control.endpoints.rules import EndpointRules
from tidings.control.models import Response, format_time
from tidings.core.config import Config, CredentialPart, Endpoint
from tidings.core.endpoint_health import DisabledReason
from tidings.kinds.registry import KINDS
from tidings.storage.endpoints import EndpointWithHealth

DeliveryStatus = Literal["ready", "disabled", "awaiting-activation"]
HoldReason = Literal["credentials_lost", "paused_by_operator", "awaiting_activation", "paused"]


class EndpointStatus(Response, kw_only=True):
    delivery_status: DeliveryStatus
    paused_by: Annotated[list[Literal["tenant", "operator"]], Meta(description="Empty if it is not paused.")]
    lost_credentials: Annotated[
        list[CredentialPart],
        Meta(description="What a database restore reverted. Deliveries wait until each is set again."),
    ]
    auto_disabled: bool
    disabled_reason: Annotated[DisabledReason | None, Meta(description="Null unless `autoDisabled`.")]
    consecutive_failures: Annotated[
        int, Meta(description="Failed attempts for a message endpoint, and dead deliveries for any other.")
    ]
    consecutive_failed_attempts: int
    failing_since: Annotated[str | None, Meta(description="The time of the first of those attempts.")]
    last_attempt_at: str | None
    last_status: int | None
    last_error: str | None


def get_status_members(
    rules: EndpointRules[Any, Any], row: EndpointWithHealth, config: Config
) -> dict[str, Any]:
    """Return the members of `EndpointStatus` for `row`."""
    endpoint, health = row.endpoint, row.current_health
    pauses = {"tenant": endpoint.paused, "operator": config.is_paused_by_operator(endpoint)}
    return {
        "delivery_status": get_delivery_status(endpoint, config),
        "paused_by": [name for name, is_paused in pauses.items() if is_paused],
        "lost_credentials": list(endpoint.lost_credentials),
        "auto_disabled": endpoint.auto_disabled,
        "disabled_reason": health.disabled_reason if endpoint.auto_disabled else None,
        "consecutive_failures": rules.count_consecutive_failures(health),
        "consecutive_failed_attempts": health.consecutive_failed_attempts,
        "failing_since": format_time(health.failing_since),
        "last_attempt_at": format_time(health.last_attempt_at),
        "last_status": health.last_status,
        "last_error": health.last_error,
    }


def get_delivery_status(endpoint: Endpoint, config: Config) -> DeliveryStatus:
    if not endpoint.enabled:
        return "disabled"
    return "ready" if KINDS[endpoint.kind].is_approved(endpoint, config) else "awaiting-activation"


def get_hold_reason(endpoint: Endpoint, config: Config, *, is_test_event: bool = False) -> HoldReason | None:
    """Return why a pending delivery to `endpoint` cannot start, or None.

    If only the tenant has paused the endpoint, the first attempt of a test event can still start.
    """
    if endpoint.lost_credentials:
        return "credentials_lost"
    if config.is_paused_by_operator(endpoint):
        return "paused_by_operator"
    if not KINDS[endpoint.kind].is_approved(endpoint, config):
        return "awaiting_activation"
    return "paused" if endpoint.paused and not is_test_event else None
