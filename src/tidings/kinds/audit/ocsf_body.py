"""Builds the OCSF body of an audit event from its record."""

import re

import msgspec
from msgspec import Raw

from tidings.core.config import split_owner
from tidings.kinds.audit import ocsf
from tidings.kinds.audit.record import Actor, AuditRecord, uid_to_string

_SYSTEM_ACTOR = Actor.for_system()
_UNKNOWN_SOURCE_ENDPOINT = ocsf.SourceEndpoint(name="unknown")
_OCSF_EMAIL = re.compile(r"[\w!#$%&'*+/=?^`{|}~.-]+@[a-zA-Z0-9-]+\.[a-zA-Z0-9.-]+", re.ASCII)

_encode = msgspec.json.Encoder().encode


def build_activity(
    record: AuditRecord, owner: str, uid: str, time_ms: int, activity_id: int, brand: str
) -> ocsf.ApiActivity:
    """Return the OCSF body for `record`, with the members that audit events and test events share."""
    owner_type, owner_id = split_owner(owner)
    organization_id = owner_id if owner_type == "organization" else None
    actor = record.actor or _SYSTEM_ACTOR
    activity = ocsf.ApiActivity(
        class_uid=ocsf.CLASS_UID,
        category_uid=ocsf.CATEGORY_UID,
        activity_id=activity_id,
        type_uid=ocsf.CLASS_UID * 100 + activity_id,
        severity_id=1,
        status_id=1,
        time=time_ms,
        metadata=ocsf.Metadata(
            ocsf.VERSION,
            uid,
            ocsf.Product(brand, brand),
            organization_id,
            correlation_uid=uid_to_string(record.correlation_id),
        ),
        api=ocsf.Api(record.operation),
        actor=ocsf.ActivityActor(_build_user(actor, brand)),
        src_endpoint=_UNKNOWN_SOURCE_ENDPOINT,
        unmapped=dict(record.details or ()),
    )
    if organization_id:
        activity.actor.user.org = ocsf.Reference(uid=organization_id)
    else:
        activity.unmapped["enterprise_id"] = Raw(_encode(owner_id))
    if record.resources:
        activity.resources = [
            ocsf.Reference(resource.type, uid_to_string(resource.uid), resource.name)
            for resource in record.resources
        ]
    if actor.type != "staff":  # the identity and IP address of staff are hidden from tenants
        _add_request_details(activity, record, actor)
    if actor.email and actor.type in (None, "user"):
        _add_email(activity, actor.email)
    return activity


def _build_user(actor: Actor, brand: str) -> ocsf.User:
    if actor.type == "system":
        return ocsf.User(name=brand, type_id=3, type="System")
    if actor.type == "staff":
        return ocsf.User(name=f"{brand} staff", type_id=ocsf.OTHER, type=f"{brand.lower()}_staff")
    uid = uid_to_string(actor.uid)
    name = actor.name or (None if uid else "unknown")  # OCSF requires `uid` or `name`
    if actor.type == "service_account":
        return ocsf.User(uid=uid, name=name, type_id=4, type="Service")
    return ocsf.User(uid=uid, name=name, type_id=1, type="User")


def _add_request_details(activity: ocsf.ApiActivity, record: AuditRecord, actor: Actor) -> None:
    if record.ip:
        activity.src_endpoint = ocsf.SourceEndpoint(ip=record.ip)
    if record.user_agent:
        activity.http_request = ocsf.HttpRequest(record.user_agent)
    if token := actor.token:
        activity.api.token = ocsf.Reference(uid=uid_to_string(token.uid), name=token.name)
    if session := actor.session:
        activity.actor.session = ocsf.UserSession(
            uid_to_string(session.uid), session.created_time, session.issuer, session.is_mfa
        )


def _add_email(activity: ocsf.ApiActivity, email: str) -> None:
    """Set the user's `email_addr` to `email`.

    If OCSF's pattern rejects `email` (a non-ASCII address, for example), `unmapped["actor_email"]` is set
    instead. An existing `actor_email` is never overwritten.
    """
    if _OCSF_EMAIL.fullmatch(email):
        activity.actor.user.email_addr = email
    else:
        activity.unmapped.setdefault("actor_email", Raw(_encode(email)))
