"""API models and rules for payment webhooks. Each webhook covers either one policy or the whole project."""

import re
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType, field

from tidings.control.endpoints.option_members import add_option_members
from tidings.control.endpoints.rules import EndpointRules
from tidings.control.endpoints.service import EndpointView
from tidings.control.models import Headers, Name, Request, Url, Version
from tidings.core.endpoint_options import EndpointOptions, list_options
from tidings.core.errors import RequestError
from tidings.core.receiver_auth import Auth, TlsSettings
from tidings.core.signing import SECRET_PREFIX
from tidings.kinds.payments.kind import PAYMENTS

_OPTIONS = list_options(PAYMENTS.name)
# The secret is used as the HMAC key without decoding, so an imported secret does not have to be base64.
_SECRET_PATTERN = re.compile(f"(?:{SECRET_PREFIX})?+[!-~]{{16,200}}")


@add_option_members(_OPTIONS, "create", after="tls")
class NewWebhook(Request):
    name: Name
    url: Url
    headers: Headers | None = None
    auth: Auth | None = None
    tls: TlsSettings | None = None


@add_option_members(_OPTIONS, "edit", after="tls")
class WebhookEdit(Request):
    version: Version
    name: Name | UnsetType = UNSET
    url: Url | UnsetType = UNSET
    headers: Headers | UnsetType = UNSET
    auth: Auth | UnsetType | None = UNSET
    tls: TlsSettings | UnsetType | None = UNSET
    enabled: bool | UnsetType = UNSET


class SetEnabledRequest(Request):
    enabled: bool
    version: Version


class RotateWebhookRequest(Request):
    version: Version


@add_option_members(_OPTIONS, "response", after="scope_review_required")
class Webhook(EndpointView, kw_only=True):
    name: str | None
    policy_id: Annotated[str | None, Meta(description="Null means project-wide.")] = field(name="policy_id")
    scope_review_required: bool = field(name="scope_review_required")
    header_names: list[str]


class WebhookWithSecret(Webhook, kw_only=True):
    secret: str


class PaymentRules(EndpointRules[Webhook, WebhookWithSecret]):
    kind = PAYMENTS
    requires_uuid_key = True
    resets_offsets_on_enable = False
    create_model = NewWebhook
    edit_model = WebhookEdit
    rotate_model = RotateWebhookRequest
    view_model = Webhook
    view_with_secret_model = WebhookWithSecret
    import_members = frozenset({"policy_id", "evidence"})

    def check_secret(self, secret: str, options: EndpointOptions) -> str:
        if not _SECRET_PATTERN.fullmatch(secret):
            raise RequestError(
                "INVALID_SECRET",
                "A payment secret is 16 to 200 ASCII characters with no space, "
                f"after an optional `{SECRET_PREFIX}`.",
            )
        return secret


PAYMENT_RULES = PaymentRules()
