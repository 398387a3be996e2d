"""The record that a producer publishes to the audit topic, and its validation."""

from functools import lru_cache, partial
from ipaddress import IPv6Address, ip_address
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Raw, Struct

from tidings.core.config import format_owner
from tidings.core.deduplication import deduplicate_record
from tidings.core.errors import InvalidRecordError
from tidings.core.json_text import decode_json, sanitize_text
from tidings.core.records import Id, ParsedRecord, RecordOrigin, check_id, check_member_spelling

NAME = "audit"

Uid = Id | int | None
Time = Annotated[int, Meta(ge=0, le=253_402_300_799_999)]  # up to the end of the year 9999


class _Model(Struct, rename="camel", omit_defaults=True, gc=False):
    pass


class Session(_Model):
    """The actor's login session."""

    uid: Annotated[Uid, Meta(description="The session's id. Never its secret.")] = None
    created_time: Annotated[Time | None, Meta(description="The start time, in Unix milliseconds.")] = None
    issuer: Annotated[str | None, Meta(description="The session's identity provider.")] = None
    is_mfa: Annotated[bool | None, Meta(description="True if a second factor was used.")] = None


class Token(_Model):
    """The API key that the actor used. Needs `uid` or `name`."""

    uid: Annotated[Uid, Meta(description="The key's id. Never the key itself.")] = None
    name: Annotated[str | None, Meta(description="The key's label.")] = None


class Actor(_Model):
    """Who performed the operation. If `type` is `staff` or `system`, receivers get no id, name or email."""

    type: Annotated[
        Literal["user", "service_account", "staff", "system"] | None,
        Meta(description="The type of actor. Default: `user`."),
    ] = None
    uid: Annotated[Uid, Meta(description="The actor's id, which `erase --actor` selects.")] = None
    name: Annotated[str | None, Meta(description="The display name.")] = None
    email: Annotated[str | None, Meta(description="A person's email address.")] = None
    session: Session | None = None
    token: Token | None = None

    @classmethod
    def for_user(cls, user_id: str) -> Self:
        return cls("user", user_id)

    @classmethod
    def for_api_key(cls, key_id: str) -> Self:
        return cls("service_account", key_id, token=Token(key_id))

    @classmethod
    def for_operator(cls, name: str | None = None, key_id: str | None = None) -> Self:
        return cls("staff", name=name, token=Token(key_id, name) if key_id else None)

    @classmethod
    def for_system(cls) -> Self:
        return cls("system")


class Resource(_Model):
    """A resource that the operation affected. Needs `uid` or `name`."""

    type: Annotated[str | None, Meta(description="The resource's type, such as `patch`.")] = None
    uid: Annotated[Uid, Meta(description="The resource's id.")] = None
    name: Annotated[str | None, Meta(description="The display name.")] = None


class AuditRecord(_Model):
    """One entry of an audit log. Needs `organizationId` or `enterpriseId`. Any id may be an integer."""

    operation: Annotated[Id, Meta(description="The operation, such as `patch.promote`.")]
    uid: Annotated[
        Uid, Meta(description="The entry's id, in ASCII with no `.`. Duplicates are dropped for 24 hours.")
    ] = None
    organization_id: Annotated[Uid, Meta(description="The organization that owns the entry.")] = None
    enterprise_id: Annotated[
        Uid, Meta(description="The enterprise that owns the entry. Ignored if `organizationId` is set.")
    ] = None
    time: Annotated[
        Time | None, Meta(description="The time, in Unix milliseconds. Default: the log append time.")
    ] = None
    scheduled: Annotated[bool | None, Meta(description="True if a schedule triggered the change.")] = None
    actor: Annotated[Actor | None, Meta(description="The actor. Default: the system.")] = None
    ip: Annotated[
        Annotated[str, Meta(max_length=100)] | None, Meta(description="The actor's IPv4 or IPv6 address.")
    ] = None
    user_agent: Annotated[str | None, Meta(description="The `User-Agent` of the actor's request.")] = None
    correlation_id: Annotated[Uid, Meta(description="The id of the actor's request.")] = None
    resources: Annotated[list[Resource] | None, Meta(description="The affected resources.")] = None
    details: Annotated[
        dict[str, Raw] | None, Meta(description="Additional members, sent unchanged as `unmapped`.")
    ] = None


_RECORD_DECODER = msgspec.json.Decoder(AuditRecord)
_ROUTING_MEMBERS = ("organizationId", "operation", "scheduled")
_deduplicate = partial(deduplicate_record, NAME)


def parse_record(value: bytes, origin: RecordOrigin) -> ParsedRecord[AuditRecord]:
    check_member_spelling(value, _ROUTING_MEMBERS)
    record = decode_json(_RECORD_DECODER, value)
    if record.organization_id is None:  # `enterpriseId` is ignored if `organizationId` is set
        check_member_spelling(value, ("enterpriseId",))
    check_id("operation", record.operation)
    owner = _get_owner(record)
    uid = _validate_uid("uid", origin.header_id if record.uid is None else record.uid)
    if uid and ("." in uid or not uid.isascii() or uid != uid.strip()):
        raise InvalidRecordError(
            "INVALID_RECORD",
            "`uid` goes into the webhook-id header, so it must be ASCII, with no `.` and no outer spaces.",
        )
    _validate_uid("correlationId", record.correlation_id)
    if record.actor:
        _check_actor(record.actor)
    for resource in record.resources or ():
        _check_uid_or_name("resources[]", resource)
    record.ip = _normalize_ip_address(record.ip) if record.ip else None
    actor_id = uid_to_string(record.actor.uid) if record.actor else None
    return ParsedRecord(record=record, owner=owner, id=uid, actor=actor_id, resolve_unique_keys=_deduplicate)


def uid_to_string(uid: Uid) -> str | None:
    return None if uid is None else str(uid)


def _validate_uid(name: str, uid: Uid) -> str | None:
    uid_text = uid_to_string(uid)
    check_id(name, uid_text)
    return uid_text


def _get_owner(record: AuditRecord) -> str:
    organization_id = _validate_uid("organizationId", record.organization_id)
    enterprise_id = _validate_uid("enterpriseId", record.enterprise_id)
    if organization_id:
        return format_owner("organization", organization_id)
    if enterprise_id:
        return format_owner("enterprise", enterprise_id)
    raise InvalidRecordError("INVALID_RECORD", "The record needs `organizationId` or `enterpriseId`.")


def _check_actor(actor: Actor) -> None:
    _validate_uid("actor.uid", actor.uid)
    if actor.session:
        _validate_uid("actor.session.uid", actor.session.uid)
    if actor.token:
        _check_uid_or_name("actor.token", actor.token)


def _check_uid_or_name(path: str, reference: Resource | Token) -> None:
    if not _validate_uid(f"{path}.uid", reference.uid) and not reference.name:
        raise InvalidRecordError("INVALID_RECORD", f"`{path}` needs `uid` or `name`.")


@lru_cache(maxsize=4096)  # parsing an address costs as much as parsing the rest of the record
def _normalize_ip_address(text: str) -> str:
    """Return the canonical form of the IP address `text`. The result fits OCSF's 40-character limit."""
    try:
        address = ip_address(text.strip())
    except ValueError:
        raise InvalidRecordError(
            "INVALID_RECORD", f"`ip` is not an IP address: {sanitize_text(text)}."
        ) from None
    if isinstance(address, IPv6Address):
        return str(address.ipv4_mapped or IPv6Address(address.packed))  # `packed` omits the zone id
    return str(address)
