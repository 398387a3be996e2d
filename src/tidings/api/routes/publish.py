"""The routes that publish records over HTTP."""

from tidings.admission.controller import get_client_id
from tidings.api.publish_idempotency import IdempotencyKeyCache, derive_record_ids
from tidings.api.router import Routes
from tidings.api.spans import trace_publishing
from tidings.control.auth.principals import Caller, Operator
from tidings.control.models import Response
from tidings.control.publishing import validation as publishing_validation
from tidings.core.config import ApiKey, InstallationKey
from tidings.core.errors import ForbiddenError
from tidings.core.ids import hash_parts
from tidings.core.kind import Kind
from tidings.kafka.buffered_producer import Headers
from tidings.kafka.publisher import Publisher
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.audit.record import AuditRecord
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.messages.record import MessageRecord
from tidings.kinds.payments.kind import PAYMENTS
from tidings.kinds.payments.record import PaymentRecord

routes = Routes("Publishing")
_idempotency_cache = IdempotencyKeyCache()


class Published(Response):
    accepted: int


def _authorize_publishing(caller: Caller, kind: Kind) -> ApiKey | None:
    """Authorize `caller`. Return its project API key, or None for the operator or a service key."""
    principal = caller.principal
    # Use a tuple, because building an `A | B` union takes 20 times as long as the `isinstance` check.
    if not isinstance(principal, (Operator, ApiKey, InstallationKey)):
        raise ForbiddenError(
            "SCOPE_REQUIRED", "Publishing needs the operator token, or a key with `events:write`."
        )
    caller.require_scope("events:write")
    if kind is AUDIT and isinstance(principal, InstallationKey):
        caller.require_operator()  # an audit record belongs to an account, not to a project
    return principal if isinstance(principal, ApiKey) else None


@routes(
    "POST /v1/publish/messages",
    202,
    MessageRecord | list[MessageRecord],
    kind=MESSAGES,
    skips_owner_check=True,
)
@routes("POST /v1/publish/audit", 202, AuditRecord | list[AuditRecord], kind=AUDIT, skips_owner_check=True)
@routes(
    "POST /v1/publish/payments",
    202,
    PaymentRecord | list[PaymentRecord],
    kind=PAYMENTS,
    skips_owner_check=True,
)
async def publish_records(
    caller: Caller, kind: Kind, publisher: Publisher, body: bytes, traceparent: str | None = None
) -> Published:
    """Publish one record, or up to 1,000 as an array or JSON Lines. Publishes none if any is invalid."""
    api_key = _authorize_publishing(caller, kind)
    if not traceparent:
        return await _publish_body(caller, kind, publisher, body, api_key, ())
    with trace_publishing(kind.name, traceparent) as headers:
        return await _publish_body(caller, kind, publisher, body, api_key, headers)


async def _publish_body(
    caller: Caller, kind: Kind, publisher: Publisher, body: bytes, api_key: ApiKey | None, headers: Headers
) -> Published:
    records = await publishing_validation.validate_records(
        caller.runtime, kind, publishing_validation.split_request_body(body), api_key
    )
    if caller.idempotency_key is None:
        await publisher.publish(kind.name, records, (), headers)
    else:
        record_ids = derive_record_ids(caller.idempotency_key, (record.value for record in records))
        scoped_key = hash_parts(
            get_client_id(caller.principal), caller.policy_id or "", kind.name, caller.idempotency_key
        )
        _idempotency_cache.check_request(scoped_key, record_ids)
        await publisher.publish(kind.name, records, record_ids, headers)
        _idempotency_cache.add_request(scoped_key, record_ids)
    return Published(len(records))
