"""Builds the audit records for the engine's own actions."""

from collections.abc import Iterable, Mapping
from uuid import uuid4

import msgspec
from msgspec import Raw

from tidings.core import clock
from tidings.core.config import split_owner
from tidings.core.kind import Publication
from tidings.kinds.audit.record import NAME, Actor, AuditRecord, Resource


def build_audit_entry(
    owner: str,
    operation: str,
    actor: Actor,
    *,
    resources: Iterable[Resource] = (),
    details: Mapping[str, object] | None = None,
) -> Publication:
    """Return an audit record of `owner` for the outbox.

    Tenants can read the record, so `resources` and `details` must not contain a secret, a header value, or
    the path or query of a URL.
    """
    owner_type, owner_id = split_owner(owner)
    if owner_type not in {"organization", "enterprise"}:
        raise ValueError(f"Only an organization or an enterprise has an audit log, and {owner} is neither.")
    record = AuditRecord(
        operation,
        uid=str(uuid4()),
        organization_id=owner_id if owner_type == "organization" else None,
        enterprise_id=owner_id if owner_type == "enterprise" else None,
        time=clock.get_time_ms(),
        actor=actor,
        resources=list(resources),
        details={name: Raw(msgspec.json.encode(value)) for name, value in (details or {}).items()},
    )
    return NAME, msgspec.json.encode(record)
