"""Describes a row of a tenant table for the operations log."""

from typing import NamedTuple

import asyncpg

from tidings.control.auditing import AuditTarget
from tidings.core.config import format_owner
from tidings.kinds.audit.record import Resource
from tidings.storage.tenants import ID_COLUMNS, Table


class RowDescription(NamedTuple):
    resource_type: str
    target: AuditTarget
    details: dict[str, object]


def describe_row(table: Table, row: asyncpg.Record) -> RowDescription:
    """Return the audit target and the details of `row`.

    The details of a project omit its organization id. If the project later moved to another organization,
    erasing the original organization would not remove that id from the audit entry.
    """

    def select_columns(*names: str) -> dict[str, object]:
        return {name: row[name] for name in names}

    resource_type = table.removesuffix("s")
    match table:
        case "enterprises" | "projects":
            return RowDescription(resource_type, AuditTarget(format_owner(resource_type, row["id"])), {})
        case "organizations":
            target = AuditTarget(format_owner(resource_type, row["id"]))
            return RowDescription(resource_type, target, select_columns("plan", "enterprise_id"))
        case "members":
            target = AuditTarget(row["owner"], user_id=row["user_id"])
            return RowDescription(resource_type, target, select_columns("role"))
        case "policies":
            target = AuditTarget(format_owner("project", row["project_id"]), Resource("policy", row["id"]))
            return RowDescription("policy", target, {})
        case "api_keys":
            owner = row["project_id"] and format_owner("project", row["project_id"])
            target = AuditTarget(owner, Resource("key", row["id"], row["name"]))
            return RowDescription("key", target, select_columns("scopes", "policy_id"))
        case _:
            resource = Resource(resource_type, row[ID_COLUMNS.get(table, "id")])
            return RowDescription(resource_type, AuditTarget(resource=resource), {})
