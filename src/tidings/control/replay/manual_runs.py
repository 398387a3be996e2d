"""The rules for a tenant's resend of one delivery. The API enforces them, and the dashboard shows them.

A run is one series of attempts of a delivery. Each resend starts a new run with the next run number.
"""

import asyncpg

from tidings.control.auth.principals import Caller
from tidings.control.endpoints.service import build_not_active_error
from tidings.control.replay.plan import get_retention_start
from tidings.core import clock
from tidings.core.errors import ConflictError, NotFoundError
from tidings.core.events import Delivery, Event
from tidings.core.reasons import describe_reason
from tidings.core.routing import get_skip_reason
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.payments.kind import PAYMENTS
from tidings.kinds.registry import KINDS
from tidings.storage import history_reader, runs

RETRYABLE_PAYMENT_STATES = "dead", "disabled"


async def build_manual_run(caller: Caller, row: asyncpg.Record) -> Delivery:
    """Return the next run of the delivery in `row`, without an access check and without starting it.

    Raises ConflictError, with a message that says what to do, if the tenant may not start a run.
    """
    pool, config, now = caller.runtime.pool, await caller.get_config(), clock.get_time_ms()
    if (event := await history_reader.get_event(pool, row["event"])) is None:
        raise NotFoundError("delivery")
    expires_at = _get_run_expiry_time(event, get_retention_start(caller.runtime, now), now)
    if (endpoint := config.endpoints.get(row["endpoint"])) is None:
        raise build_not_active_error("endpoint_deleted")
    if reason := get_skip_reason(KINDS[event.kind], event, endpoint, config):
        raise build_not_active_error(reason)
    is_payment = event.kind == PAYMENTS.name
    if is_payment and row["state"] not in RETRYABLE_PAYMENT_STATES:
        raise ConflictError(
            "DELIVERY_NOT_RETRYABLE",
            f"Only a dead or disabled delivery can be retried, and this one is {row['state']}.",
        )
    delivery = Delivery(
        id=row["id"],
        endpoint=endpoint.internal_id,
        generation=endpoint.generation,
        expires_at=expires_at,
        event=event,
        trigger="manual",
        # For a payment, derive the run number from the history row. Until the first retry has ended, a second
        # retry gets the same number and is rejected as a conflict.
        run=(row["run"] if is_payment else await runs.get_last_run(pool, row["id"])) + 1,
    )
    # Check the markers before setting `issued_at`, because a later `issued_at` overrides a cancellation.
    if config.markers.find_terminating_marker(delivery):
        raise ConflictError("DELIVERY_NOT_RETRYABLE", describe_reason("cancelled_by_operator"))
    delivery.issued_at = clock.get_time_ms()
    return delivery


def _get_run_expiry_time(event: Event, retention_start: int, now: int) -> int:
    """Return the expiry time of a manual run that starts at `now`.

    Raises ConflictError if `event` is too old, or is an audit event.
    """
    if event.kind == PAYMENTS.name:
        if (expires_at := PAYMENTS.get_expiry_time(event)) <= now:
            raise ConflictError(
                "DELIVERY_EXPIRED", "The event is over 24 hours old. Read the payment instead."
            )
        return expires_at
    if event.kind != MESSAGES.name:
        raise ConflictError(
            "DELIVERY_NOT_RETRYABLE", "Only the operator can send an audit event again. Ask for a replay."
        )
    if event.log_append_time < retention_start:  # the run's result would not be recorded in history
        raise ConflictError(
            "DELIVERY_EXPIRED", "The message is older than the retention period. Publish it again instead."
        )
    return now + MESSAGES.ttl_ms
