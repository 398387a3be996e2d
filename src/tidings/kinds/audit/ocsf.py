"""Structs and constants for OCSF's API Activity class. They cover only the subset that audit events use."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

VERSION = "1.9.0"
CATEGORY_UID = 6
CLASS_UID = 6003
OTHER = 99  # the value for "Other" in every OCSF enumeration


class _Model(Struct, omit_defaults=True, gc=False):
    """The base class of the OCSF objects. OCSF allows no null, so a member with no value is omitted."""


class Product(_Model):
    """The installation's brand."""

    name: str
    vendor_name: str


class Metadata(_Model):
    """The identifiers of the event."""

    version: Annotated[str, Meta(description="The OCSF version.")]
    uid: Annotated[str, Meta(description="The producer's `uid`, or a UUID if the record has none.")]
    product: Product
    tenant_uid: Annotated[str | None, Meta(description="The organization's id.")] = None
    log_name: Annotated[str | None, Meta(description="`audit`; absent from a test event.")] = None
    correlation_uid: Annotated[str | None, Meta(description="The id of the actor's request.")] = None


class Reference(_Model):
    """An organization, an API key or a resource."""

    type: str | None = None
    uid: str | None = None
    name: str | None = None


class Api(_Model):
    """The operation, and the API key with which it was performed."""

    operation: str
    token: Reference | None = None


class User(_Model, kw_only=True):
    """A person, a service account, the installation's staff or the system."""

    uid: str | None = None
    name: str | None = None
    email_addr: str | None = None
    type_id: Annotated[int, Meta(description="1 person, 3 system, 4 service account, 99 staff.")]
    type: str
    org: Reference | None = None


class UserSession(_Model):
    """The actor's login session."""

    uid: str | None = None
    created_time: int | None = None
    issuer: str | None = None
    is_mfa: bool | None = None


class ActivityActor(_Model):
    """The actor that performed the operation."""

    user: User
    session: UserSession | None = None


class SourceEndpoint(_Model):
    """The actor's address, or the name `unknown`."""

    ip: str | None = None
    name: str | None = None


class HttpRequest(_Model):
    """The actor's request."""

    user_agent: str


class ApiActivity(_Model, kw_only=True):
    """An OCSF 1.9.0 API Activity event."""

    class_uid: Annotated[int, Meta(description="6003, API Activity.")]
    category_uid: Annotated[int, Meta(description="6, Application Activity.")]
    activity_id: Annotated[int, Meta(description="1 create, 2 read, 3 update, 4 delete, 99 other.")]
    activity_name: Annotated[str | None, Meta(description="The operation, for activity 99.")] = None
    type_uid: Annotated[int, Meta(description="600300 plus `activity_id`.")]
    severity_id: Annotated[int, Meta(description="1, informational.")]
    status_id: Annotated[int, Meta(description="1, success.")]
    time: Annotated[
        int, Meta(description="The time of the operation, in Unix milliseconds. Order events by it.")
    ]
    metadata: Metadata
    api: Api
    actor: ActivityActor
    src_endpoint: SourceEndpoint
    http_request: HttpRequest | None = None
    resources: Annotated[list[Reference] | None, Meta(description="The affected resources.")] = None
    unmapped: Annotated[
        dict[str, Raw],
        Meta(description="The record's `details`, plus `enterprise_id` if the owner is an enterprise."),
    ]
