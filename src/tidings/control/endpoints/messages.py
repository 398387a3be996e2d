"""API models and rules for message endpoints, which receive the event types that a project defines."""

from typing import Annotated, ClassVar

from msgspec import UNSET, Meta, UnsetType

from tidings.control.endpoints.option_members import add_option_members
from tidings.control.endpoints.rules import EndpointRules, TypeSelection
from tidings.control.endpoints.service import EndpointView
from tidings.control.models import Description, Headers, Name, Request, Response, Url, Version
from tidings.core import clock
from tidings.core.config import Config
from tidings.core.endpoint_options import EndpointOptions, list_options
from tidings.core.receiver_auth import Auth, TlsSettings
from tidings.core.signing import DEFAULT_OVERLAP_SECONDS, Credentials
from tidings.kinds.messages.event_types import check_patterns
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.messages.secrets import check_format_change, check_message_secret

_OPTIONS = list_options(MESSAGES.name)

Types = Annotated[
    list[Name], Meta(max_length=500, description="Event type names or patterns. Null selects every type.")
]


@add_option_members(_OPTIONS, "create", after="headers")
class NewEndpoint(Request):
    url: Url
    description: Description | None = None
    types: Types | None = None
    headers: Headers | None = None
    auth: Auth | None = None
    tls: TlsSettings | None = None
    secret: Annotated[
        str | None, Meta(description="An existing secret to keep using: a `whsk_` key if `signature` is set.")
    ] = None


@add_option_members(_OPTIONS, "edit", after="headers")
class EndpointEdit(Request):
    url: Url | UnsetType = UNSET
    description: Description | UnsetType | None = UNSET
    types: Types | UnsetType | None = UNSET
    headers: Headers | UnsetType = UNSET
    auth: Auth | UnsetType | None = UNSET
    tls: TlsSettings | UnsetType | None = UNSET
    enabled: bool | UnsetType = UNSET
    version: Version | None = None


class RotateEndpointRequest(Request):
    overlap_seconds: Annotated[
        float,
        Meta(
            ge=0,
            le=30 * 86400,
            description="How long requests are also signed with the old secret. 0 revokes all old secrets.",
        ),
    ] = DEFAULT_OVERLAP_SECONDS


@add_option_members(_OPTIONS, "response", after="types")
class MessageEndpoint(EndpointView, kw_only=True):
    description: str | None
    types: list[str] | None
    paused: bool
    header_names: list[str]
    old_secrets_expire_at: Annotated[
        list[str],
        Meta(description="The expiry time of each old secret that is still in use, newest secret first."),
    ]
    public_key: Annotated[str | None, Meta(description="`whpk_…`. Null unless `signature` is set.")]
    signing_id: Annotated[str | None, Meta(description="The endpoint id that a `v2a` signature covers.")]


class MessageEndpointWithSecret(MessageEndpoint, kw_only=True):
    secret: Annotated[
        str,
        Meta(description="The verification key. With the `signature` option, it equals `publicKey`."),
    ]


class EditedMessageEndpoint(MessageEndpoint, kw_only=True):
    secret: Annotated[str | UnsetType, Meta(description="Present only if `signature` changed.")] = UNSET


class MessageEndpoints(Response):
    endpoints: list[MessageEndpoint]


class MessageRules(EndpointRules[MessageEndpoint, MessageEndpointWithSecret]):
    kind = MESSAGES
    counts_failed_attempts = True
    create_model = NewEndpoint
    edit_model = EndpointEdit
    rotate_model = RotateEndpointRequest
    view_model = MessageEndpoint
    view_with_secret_model = MessageEndpointWithSecret
    field_names: ClassVar = {"description": "name"}
    import_members = frozenset({"events", "types"})

    def resolve_types(self, selection: TypeSelection, owner: str, config: Config) -> frozenset[str] | None:
        if not isinstance(selection, list):
            return None
        check_patterns(selection)
        return frozenset(selection)

    def check_secret(self, secret: str, options: EndpointOptions) -> str:
        return check_message_secret(secret, options)

    def check_edit(self, saved: EndpointOptions, options: EndpointOptions, credentials: Credentials) -> None:
        if options.format != saved.format:
            check_format_change(credentials.get_active_secrets(clock.get_time_ms()), options.format)


MESSAGE_RULES = MessageRules()
