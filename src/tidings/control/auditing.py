"""Writes the audit entries of privileged actions, to the operations log and to the tenants' audit logs.

Erasing a tenant or a user deletes the entries whose `AuditTarget` identifies that tenant or user (see
`tidings.kinds.audit.reducer`). Erasure does not search an entry's other details, so they must not contain
the id of a tenant or a user.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tidings.core.config import Config, Endpoint, format_owner, split_owner
from tidings.core.kind import Publication
from tidings.kinds.audit.catalogue import OPERATIONS_LOG_OWNER
from tidings.kinds.audit.entries import build_audit_entry
from tidings.kinds.audit.record import Actor, Resource
from tidings.storage import outbox, tenants
from tidings.storage.pool import Connection


@dataclass(frozen=True)
class AuditTarget:
    """The object of an action. Erasing `owner` or `user_id` deletes every entry that has this target."""

    owner: str | None = None  # such as `project:prj_1`
    resource: Resource | None = None  # such as an endpoint or a key. Never a payment or a message key.
    user_id: str | None = None

    @classmethod
    def for_endpoint(cls, endpoint: Endpoint) -> AuditTarget:
        return cls(endpoint.owner, Resource("webhook_endpoint", endpoint.id))

    @classmethod
    def for_selection(
        cls, config: Config, internal_id: str | None, project_id: str | None, organization_id: str | None
    ) -> AuditTarget:
        """Return the target for the first id that is set, or INSTALLATION if none is set."""
        if internal_id:
            return cls.for_endpoint(config.endpoints[internal_id])
        if project_id:
            return cls(format_owner("project", project_id))
        return cls(format_owner("organization", organization_id)) if organization_id else INSTALLATION

    @property
    def _typed_ids(self) -> list[tuple[str, str]]:
        owners = [split_owner(self.owner)] if self.owner else []
        return [*owners, ("user", self.user_id)] if self.user_id else owners

    @property
    def resources(self) -> list[Resource]:
        return [*filter(None, [self.resource]), *(Resource(*typed_id) for typed_id in self._typed_ids)]

    @property
    def details(self) -> dict[str, object]:
        return {f"{type_name}_id": id_ for type_name, id_ in self._typed_ids}


INSTALLATION = AuditTarget()


async def write_audit_entries(
    tx: Connection,
    actor: Actor,
    operation: str,
    target: AuditTarget = INSTALLATION,
    details: Mapping[str, object] | None = None,
    *,
    owners: Iterable[str] = (),
) -> None:
    """Add an entry to the operations log, and to the audit log of each owner in `owners`.

    The entries are written to the outbox in `tx`. A project's entry goes to the audit log of its
    organization, and an unregistered project is skipped. If `actor` is a staff member, only the operations
    log shows their identity. A tenant's log includes `target` only if `target.owner` belongs to that log.

    Every entry gets `details`, without the items whose value is None. `details` must not identify a tenant, a
    user, a payment or a message key, because an erasure would not find the entry.
    """
    owners = set(owners)
    accounts = await _get_accounts(tx, owners | {target.owner} if target.owner else owners)
    if target.owner and target.owner not in accounts:  # the project was erased during the action
        target = INSTALLATION
    details = {name: value for name, value in (details or {}).items() if value is not None}
    tenant_logs = {accounts[owner] for owner in owners if owner in accounts} - {OPERATIONS_LOG_OWNER}
    target_log = accounts.get(target.owner or "")
    await outbox.add_records(
        tx,
        [
            _build_entry(OPERATIONS_LOG_OWNER, _convert_staff_actor(actor), operation, target, details),
            *(
                _build_entry(log, actor, operation, target if log == target_log else INSTALLATION, details)
                for log in sorted(tenant_logs)
            ),
        ],
    )


async def write_operations_entries(
    tx: Connection, actor: Actor, operation: str, entries: Iterable[tuple[AuditTarget, Mapping[str, object]]]
) -> None:
    """Add an entry to the operations log for each (target, details) in `entries`, in one statement.

    The caller must hold the configuration lock, and must have checked that the targets exist.
    """
    log_actor = _convert_staff_actor(actor)
    await outbox.add_records(
        tx, [_build_entry(OPERATIONS_LOG_OWNER, log_actor, operation, *entry) for entry in entries]
    )


def _build_entry(
    log_owner: str, actor: Actor, operation: str, target: AuditTarget, details: Mapping[str, object]
) -> Publication:
    return build_audit_entry(
        log_owner, operation, actor, resources=target.resources, details={**details, **target.details}
    )


def _convert_staff_actor(actor: Actor) -> Actor:
    """Convert a staff `actor` to a user or service account, because entries hide a staff actor's identity.

    The converted actor has no `uid`, so `erase --actor` cannot delete an operator's entries. Any other
    `actor` is returned unchanged.
    """
    if actor.type != "staff":
        return actor
    return Actor("service_account" if actor.token else "user", name=actor.name, token=actor.token)


async def _get_accounts(tx: Connection, owners: set[str]) -> dict[str, str]:
    """Map each of `owners` to the owner of its audit log. Unregistered projects are omitted."""
    config = Config(projects=await tenants.get_projects(tx, owners))
    return {
        owner: get_audit_log_owner(owner, config)
        for owner in owners
        if split_owner(owner)[0] != "project" or split_owner(owner)[1] in config.projects
    }


def get_audit_log_owner(owner: str, config: Config) -> str:
    """Return the owner of the audit log that records changes to `owner`.

    A project uses its organization's audit log. Any other owner has its own audit log.
    """
    owner_type, owner_id = split_owner(owner)
    return (
        format_owner("organization", config.projects[owner_id].organization_id)
        if owner_type == "project"
        else owner
    )
