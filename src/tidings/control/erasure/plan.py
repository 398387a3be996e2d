"""Builds the markers that erase a target, and finds the tenants to delete."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from typing import Annotated, Any, Literal
from uuid import uuid4

import msgspec
from msgspec import Meta, Struct

from tidings.control.erasure import queries
from tidings.control.history.related_payments import find_related_subjects
from tidings.control.models import Name, Request
from tidings.core import clock
from tidings.core.config import format_owner
from tidings.core.errors import RequestError
from tidings.core.ids import get_id_timestamp
from tidings.core.markers import AUDIT_KIND, Marker, hash_identifier
from tidings.storage import markers, tenants
from tidings.storage.event_bodies import decode_body
from tidings.storage.pool import Db

# The maximum difference between the timestamp of an import's audit entry and the `created_at` of the
# endpoints that it inserted. The value allows for clock skew.
MAX_IMPORT_DELAY_MS = 10 * clock.MINUTE_MS
MAX_USERS_PER_MARKER = 1000  # keeps a marker's Kafka record small

Scope = Literal["organization", "project", "payment", "key", "actor"]
SUBJECT_KINDS: dict[Scope, str] = {"payment": "payments", "key": "messages"}


class Target(Request, kw_only=True):
    organization: Name | None = None
    project: Name | None = None
    payment: Annotated[Name | None, Meta(description="A payment id. Needs `project`.")] = None
    key: Annotated[Name | None, Meta(description="A message key. Needs `project`.")] = None
    actor: Name | None = None

    @property
    def scope(self) -> Scope:
        match [name for name in self.__struct_fields__ if getattr(self, name)]:
            case ["organization"]:
                return "organization"
            case ["project"]:
                return "project"
            case ["project", "payment"]:
                return "payment"
            case ["project", "key"]:
                return "key"
            case ["actor"]:
                return "actor"
        raise RequestError(
            "INVALID_REQUEST",
            "Set one of `organization`, `project` and `actor`. `project` may have a `payment` or a `key`.",
        )

    @property
    def id(self) -> str:
        return str(getattr(self, self.scope))


@dataclass
class ErasurePlan:
    markers: list[Marker]  # the first marker selects the target, and its id is the erasure's id
    tenants: Collection[str] = ()  # the registered owners whose configuration is deleted
    # The unhashed payment ids or message key. Empty unless the target is a payment or a key.
    subjects: set[str] = field(default_factory=set)


async def build_plan(
    db: Db, target: Target, until: int, import_entry_markers: Collection[Marker]
) -> ErasurePlan:
    """Return the markers that erase `target` up to `until`, and the tenants to delete.

    `import_entry_markers` is the result of `build_import_entry_markers`. That function is slow, so the
    caller must call it before acquiring any lock.
    """
    if target.actor:
        return ErasurePlan([_make_marker(until, actor=hash_identifier(target.actor))])
    if kind := SUBJECT_KINDS.get(target.scope):
        owner, subjects = format_owner("project", str(target.project)), {target.id}
        while target.payment and (related := await find_related_subjects(db, owner, subjects) - subjects):
            subjects |= related
        marker = _make_marker(until, owners=_hash_all([owner]), subjects=_hash_all(subjects), event_kind=kind)
        return ErasurePlan([marker], subjects=subjects)
    owner = format_owner(target.scope, target.id)
    tenant_owners = await queries.find_tenants(db, owner)
    owner_hashes, organization_hash = _hash_all([owner, *tenant_owners]), None
    if target.organization:
        owner_hashes |= await _find_erased_projects(db, hash_identifier(owner))
    elif project := (await tenants.get_projects(db, [owner])).get(target.id):
        organization_hash = hash_identifier(format_owner("organization", project.organization_id))
    user_subjects = [
        format_owner("user", user_id) for user_id in await queries.list_exclusive_members(db, [owner])
    ]
    return ErasurePlan(
        [
            _make_marker(until, owners=owner_hashes, organization=organization_hash),
            # This marker selects the audit entries whose subject is an erased tenant. It omits `owners`,
            # because such entries are also in the operations log and, if a project has moved, in the audit
            # logs of its previous organizations.
            _make_marker(until, subjects=owner_hashes, event_kind=AUDIT_KIND),
            # These markers select the sign-in entries of the users who belong only to the erased tenant.
            *(
                _make_marker(until, subjects=_hash_all(batch), event_kind=AUDIT_KIND)
                for batch in batched(user_subjects, MAX_USERS_PER_MARKER, strict=False)
            ),
            *import_entry_markers,
        ],
        tenant_owners,
    )


async def _find_erased_projects(db: Db, organization_hash: str) -> set[str]:
    """Return the owner hashes of the organization's erased projects, except re-registered projects.

    The result also contains `organization_hash` if the organization was erased and is not registered again.
    """
    project_hashes: set[str] = set()
    for marker in await markers.find_erasures_containing(db, organization_hash):
        if marker.erases_tenants:
            project_hashes |= marker.owners or set()
        elif marker.event is None and marker.owners == frozenset({organization_hash}):
            # This branch handles a project erasure whose markers have no `organization` member. One marker of
            # such an erasure has the organization in `owners` and the project in `subjects`.
            project_hashes |= marker.subjects or set()
    return project_hashes and project_hashes - _hash_all(await tenants.list_erasable_owners(db))


class _Resource(Struct):
    uid: str | None = None


class _ImportEntry(Struct):
    resources: list[_Resource] = []


async def build_import_entry_markers(db: Db, target: Target) -> list[Marker]:
    """Return a marker for each `operator.import` audit entry that lists an endpoint of `target`'s projects.

    Entries that have a subject are omitted, because the plan's other markers select them.
    """
    if target.scope not in ("organization", "project"):
        return []
    tenant_owners = await queries.find_tenants(db, format_owner(target.scope, target.id))
    entry_markers = []
    for row in await queries.list_import_entries(db, tenant_owners, MAX_IMPORT_DELAY_MS):
        with suppress(msgspec.DecodeError):
            resources = msgspec.json.decode(decode_body(row["body"]), type=_ImportEntry).resources
            if not {resource.uid for resource in resources}.isdisjoint(row["endpoint_ids"]):
                # The hash of "" matches an event that has no subject. `subjects` must be set, because a
                # marker with only `owners` would also delete the organization that owns the entry.
                selectors = {"owners": _hash_all([row["owner"]]), "subjects": _hash_all([""])}
                timestamp = get_id_timestamp(row["id"])
                entry_markers.append(_make_marker(timestamp, since=timestamp, event=row["id"], **selectors))
    return entry_markers


def _hash_all(names: Collection[str]) -> frozenset[str]:
    return frozenset(map(hash_identifier, names))


def _make_marker(until: int, **members: Any) -> Marker:
    return Marker(id=str(uuid4()), action="erase", issued_at=clock.get_time_ms(), until=until, **members)
