"""Operational events: messages that tell a project that an endpoint is failing, recovered or disabled."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from tidings.core.clock import format_rfc3339
from tidings.core.config import Config, Endpoint, format_owner, split_owner
from tidings.core.endpoint_health import Health, HealthTransition
from tidings.core.ids import hash_parts
from tidings.core.kind import Publication
from tidings.kinds.audit.entries import build_audit_entry
from tidings.kinds.audit.record import Actor, Resource
from tidings.kinds.messages.event_types import OPERATIONAL_EVENT_TYPES, RESERVED_PREFIX
from tidings.kinds.messages.record import NAME, MessageRecord


class OperationalEventData(Struct, rename="camel"):
    """The `data` of a `tidings.endpoint.*` message."""

    endpoint_id: Annotated[str, Meta(description="The id of the affected endpoint.")]
    origin: Annotated[str, Meta(description="The endpoint's URL without the path and query.")]
    failing_since: Annotated[str | None, Meta(description="The time of the first failure, in RFC 3339.")]
    last_status: Annotated[int | None, Meta(description="The HTTP status of the last attempt.")]
    last_error: Annotated[str | None, Meta(description="The last attempt's error, if it got no status.")]


def get_message_key(endpoint: Endpoint) -> str:
    """Return the `key` of all operational events about `endpoint`. A key's events are numbered in order."""
    return RESERVED_PREFIX + endpoint.internal_id


def build_health_events(
    transition: HealthTransition, endpoint: Endpoint, health: Health, config: Config
) -> Iterator[Publication]:
    _, project_id = split_owner(endpoint.owner)
    failing_since = None if health.failing_since is None else format_rfc3339(health.failing_since)
    event_data = OperationalEventData(
        endpoint.id, endpoint.origin, failing_since, health.last_status, health.last_error
    )
    # The id derives from the triggering attempt, so an event republished after a crash is deduplicated.
    record_id = hash_parts(
        endpoint.internal_id, transition, str(health.generation), str(health.last_attempt_at)
    ).hex()
    data = Raw(msgspec.json.encode(event_data))
    event_type = OPERATIONAL_EVENT_TYPES[transition]
    record = MessageRecord(project_id, event_type, data, record_id, get_message_key(endpoint))
    yield NAME, msgspec.json.encode(record)

    if transition == "disabled" and (project := config.projects.get(project_id)):
        yield build_audit_entry(
            format_owner("organization", project.organization_id),
            "webhook_endpoint.disable",
            Actor.for_system(),
            resources=[Resource("webhook_endpoint", endpoint.id)],
            details={"project_id": project_id, **msgspec.structs.asdict(event_data)},
        )
