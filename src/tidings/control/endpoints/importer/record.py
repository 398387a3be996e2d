"""One record of an import file, and the validation that needs no database."""

from typing import Annotated, Literal, get_args, get_origin

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tidings.control.endpoints.audit import AUDIT_RULES
from tidings.control.endpoints.messages import MESSAGE_RULES, Types
from tidings.control.endpoints.option_members import add_option_members
from tidings.control.endpoints.option_rules import build_options
from tidings.control.endpoints.payments import PAYMENT_RULES
from tidings.control.models import Description, Headers, Request, Url
from tidings.core.config import format_owner
from tidings.core.endpoint_options import OPTION_FIELDS, EndpointOptions, list_options
from tidings.core.errors import RequestError
from tidings.core.json_text import decode_json
from tidings.core.receiver_auth import Auth, TlsSettings
from tidings.core.records import Id, check_id
from tidings.kinds.payments.attribution import Evidence
from tidings.kinds.registry import KindName

RULES_BY_KIND = {rules.kind.name: rules for rules in (PAYMENT_RULES, AUDIT_RULES, MESSAGE_RULES)}

EventSelection = Literal["all", "*"] | Types | None


@add_option_members(OPTION_FIELDS.values(), "create", after="headers")
class ImportedEndpoint(Request, kw_only=True):
    """One record of the file that `tidings endpoints import` reads. A record has exactly one owner."""

    kind: KindName
    id: Annotated[Id, Meta(description="Unique within the owner.")]
    project_id: Id | None = None
    organization_id: Id | None = None
    enterprise_id: Id | None = None
    url: Url
    secret: str
    enabled: bool
    version: Annotated[int, Meta(ge=0, le=2**30)] | None = None
    name: Annotated[Description | None, Meta(description="The endpoint's name or description.")] = None
    description: Annotated[Description | None, Meta(description="An alias of `name`.")] = None
    policy_id: Annotated[
        Id | UnsetType | None,
        Meta(description="Null means project-wide. If omitted, the policy is inferred from `evidence`."),
    ] = UNSET
    evidence: Evidence | None = None
    events: Annotated[EventSelection, Meta(description="Default: all.")] = None
    types: Annotated[EventSelection, Meta(description="An alias of `events`.")] = None
    headers: Headers | None = None
    auth: Auth | None = None
    tls: TlsSettings | None = None


_DECODER = msgspec.json.Decoder(ImportedEndpoint)
_ENUM_VALUES = {"kind": get_args(KindName)} | {
    option.wire_name: get_args(option.value_type)
    for option in OPTION_FIELDS.values()
    if get_origin(option.value_type) is Literal
}
_ACCEPTED_MEMBERS = {
    kind: rules.import_members | {option.name for option in list_options(kind)}
    for kind, rules in RULES_BY_KIND.items()
}
_KIND_SPECIFIC_FIELDS = [
    field
    for field in msgspec.structs.fields(ImportedEndpoint)
    if any(field.name in members for members in _ACCEPTED_MEMBERS.values())
]


def build_import_error(message: str) -> RequestError:
    return RequestError("INVALID_IMPORT", message)


def decode_record(value: bytes) -> ImportedEndpoint:
    """Decode one record, and validate its `id` and its alias members.

    Raises `RequestError` if the record is invalid. If an enumerated member is invalid or missing, the error
    message lists the member's valid values.
    """
    try:
        record = decode_json(_DECODER, value)
    except RequestError as error:
        for member, values in _ENUM_VALUES.items():
            if f"`$.{member}`" in error.message or f"required field `{member}`" in error.message:
                choices = ", ".join(f"`{choice}`" for choice in values)
                raise build_import_error(f"{error.message} `{member}` must be one of {choices}.") from None
        raise
    for member, alias in ("events", "types"), ("name", "description"):
        if getattr(record, member) is not None and getattr(record, alias) is not None:
            raise build_import_error(f"Specify `{member}` or `{alias}`, not both.")
    check_id("id", record.id)
    if record.id in (".", ".."):
        raise build_import_error(f"`id` cannot be `{record.id}`, because it is not a valid URL path segment.")
    return record


def check_kind_specific_fields(record: ImportedEndpoint) -> None:
    """Reject a field that `record.kind` does not accept. Null and default values are ignored."""
    for field in _KIND_SPECIFIC_FIELDS:
        is_set = getattr(record, field.name) not in (None, field.default)
        if is_set and field.name not in _ACCEPTED_MEMBERS[record.kind]:
            raise build_import_error(f"An endpoint of the kind `{record.kind}` has no `{field.encode_name}`.")


def get_owner(record: ImportedEndpoint) -> str:
    """Return the record's owner, such as `project:prj_1`.

    `record` must name exactly one owner, and `record.kind` must accept that owner's type. A violation of
    either rule raises `RequestError`.
    """
    owner_ids = {
        "project": record.project_id,
        "organization": record.organization_id,
        "enterprise": record.enterprise_id,
    }
    owners = [(owner_type, owner_id) for owner_type, owner_id in owner_ids.items() if owner_id]
    accepted_types = RULES_BY_KIND[record.kind].owner_types
    if len(owners) != 1 or owners[0][0] not in accepted_types:
        expected = " or ".join(f"`{owner_type}Id`" for owner_type in accepted_types)
        raise build_import_error(
            f"An endpoint of the kind `{record.kind}` needs {expected}, and no other owner."
        )
    return format_owner(*owners[0])


def get_type_selection(record: ImportedEndpoint) -> list[str] | None:
    """Return the names or patterns in `events` or `types`, or None if `record` selects every event.

    Raises `RequestError` if the list is empty.
    """
    member, selection = ("events", record.events) if record.types is None else ("types", record.types)
    if selection == []:
        raise build_import_error(f"`{member}` is empty. Omit it to select every event.")
    return selection if isinstance(selection, list) else None


def get_options(record: ImportedEndpoint) -> EndpointOptions:
    return build_options(
        RULES_BY_KIND[record.kind].kind, {name: getattr(record, name) for name in OPTION_FIELDS}
    )
