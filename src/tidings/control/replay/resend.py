"""Sends a delivery again, with the same delivery id and event body.

Each resend starts a new run, which is a numbered series of attempts of the delivery.
"""

from collections.abc import Collection

from tidings.control import idempotency
from tidings.control.auth.principals import Caller
from tidings.control.endpoints import service as endpoints_service
from tidings.control.endpoints.change import audit_privileged_action
from tidings.control.endpoints.payments import PAYMENT_RULES
from tidings.control.history import deliveries
from tidings.control.models import Name, Request, Response
from tidings.control.replay import queries
from tidings.control.replay.authorization import authorize_message_endpoint
from tidings.control.replay.manual_runs import build_manual_run
from tidings.core.errors import ConflictError, NotFoundError
from tidings.core.events import Delivery
from tidings.storage import outbox, runs
from tidings.storage.pool import Connection, transaction


async def start_runs(tx: Connection, deliveries: Collection[Delivery], job: str | None = None) -> set[str]:
    """Queue `deliveries` in order, skipping any whose `run` is already recorded. Return the queued ids."""
    claimed_ids = await runs.insert_runs(tx, [(delivery.id, delivery.run) for delivery in deliveries], job)
    await outbox.add_deliveries(tx, [delivery for delivery in deliveries if delivery.id in claimed_ids])
    return claimed_ids


class RetryRequest(Request):
    delivery_id: Name


class RetryResponse(Response):
    delivery_id: str
    event_id: str


async def retry_delivery(
    caller: Caller, project_id: str | None, endpoint_id: str, request: RetryRequest
) -> RetryResponse:
    """Start a new run of a payment delivery. The delivery must be dead or disabled, and not expired."""
    scope = await PAYMENT_RULES.authorize_scope(caller, project_id)
    endpoint = (await endpoints_service.require_endpoint(caller, scope, endpoint_id)).endpoint
    row, _ = await deliveries.find_delivery(caller, request.delivery_id)
    if row["endpoint"] != endpoint.internal_id:
        raise NotFoundError("delivery")
    delivery = await build_manual_run(caller, row)
    response = RetryResponse(delivery.id, delivery.event.id)
    async with transaction(caller.runtime.pool) as tx:
        await idempotency.claim_key(caller, tx, response)
        if not await start_runs(tx, [delivery]):
            raise ConflictError("DELIVERY_NOT_RETRYABLE", "The delivery is already being retried.")
        await audit_privileged_action(caller, tx, "retry", endpoint, {"delivery_id": delivery.id})
    return response


async def resend_delivery(caller: Caller, project_id: str | None, delivery_id: str) -> RetryResponse:
    """Start a new run of a message delivery, regardless of its state. Any unfinished run is replaced."""
    row, endpoint = await deliveries.find_delivery(caller, delivery_id)
    await authorize_message_endpoint(caller, project_id, endpoint, "webhooks:write", "delivery")
    delivery = await build_manual_run(caller, row)
    response = RetryResponse(delivery.id, delivery.event.id)
    async with transaction(caller.runtime.pool) as tx:
        await idempotency.claim_key(caller, tx, response)
        await queries.reserve_waiting_retries(tx, [delivery], delivery.issued_at)
        await start_runs(tx, [delivery])  # concurrent resends share one run
        await audit_privileged_action(caller, tx, "resend", endpoint, {"delivery_id": delivery.id})
    return response
