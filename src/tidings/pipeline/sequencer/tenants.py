"""Finds a record's tenant at a fraction of the cost of parsing the record."""

import msgspec
from msgspec import Struct

from tidings.core.envelopes import unwrap_record
from tidings.core.errors import InvalidRecordError
from tidings.core.records import MAX_ID_BYTES

NO_TENANT = ""


class _ProjectRecord(Struct, rename="camel", gc=False):
    project_id: str | int = NO_TENANT


class _AuditRecord(Struct, rename="camel", gc=False):
    organization_id: str | int | None = None
    enterprise_id: str | int | None = None


_decode_project_record = msgspec.json.Decoder(_ProjectRecord).decode
_decode_audit_record = msgspec.json.Decoder(_AuditRecord).decode


def get_tenant(value: bytes, is_audit: bool) -> str:
    """Return the id of the record's owner, or NO_TENANT if that id is missing, unreadable or too long.

    A record yields the same id with or without an envelope, so deferral preserves each tenant's order.
    """
    try:
        owner_id = _read_owner_id(value, is_audit) or _read_owner_id(unwrap_record(value), is_audit)
    except InvalidRecordError:
        return NO_TENANT
    return owner_id if len(owner_id) <= MAX_ID_BYTES else NO_TENANT


def _read_owner_id(value: bytes, is_audit: bool) -> str:
    try:
        if not is_audit:
            return str(_decode_project_record(value).project_id)
        record = _decode_audit_record(value)
    except msgspec.DecodeError, ValueError, RecursionError:
        return NO_TENANT
    owner_id = record.enterprise_id if record.organization_id is None else record.organization_id
    return NO_TENANT if owner_id is None else str(owner_id)
