"""Applies the result of one request to each delivery that the request carried."""

import dataclasses
from collections.abc import Sequence
from random import random

import structlog

from tidings.core import clock
from tidings.core.config import Config, Endpoint
from tidings.core.events import Attempt, DeliveryUpdate, State
from tidings.core.routing import get_terminal_state
from tidings.egress.client import SendResult
from tidings.kinds.registry import KINDS
from tidings.pipeline.sender.attempt_metrics import AttemptMetrics
from tidings.pipeline.sender.handover import Handover
from tidings.pipeline.sender.journal import Journal
from tidings.pipeline.sender.pending_deliveries import PendingDeliveries
from tidings.pipeline.sender.retry_policy import get_retry_decision
from tidings.pipeline.sender.state import PendingDelivery, build_update
from tidings.settings import Settings
from tidings.storage.config_cache import ConfigCache

log = structlog.get_logger()


def _rank_for_health(update: DeliveryUpdate) -> tuple[bool, bool, int]:
    """Return a sort key. Only the highest-ranked update of a batch counts toward the endpoint's health."""
    return not update.is_operational, update.state == "dead", update.attempts


class AttemptRecorder:
    def __init__(
        self, settings: Settings, config_cache: ConfigCache, journal: Journal, pending: PendingDeliveries
    ) -> None:
        self._config_cache, self._journal, self._pending = config_cache, journal, pending
        self.kinds = {
            name: dataclasses.replace(kind, retry_delays=settings.retry_delays[name] or kind.retry_delays)
            for name, kind in KINDS.items()
        }
        self.metrics = AttemptMetrics()
        # Set when the partitions are revoked. Results then go to `handover` instead of `_pending`.
        self.handover: Handover | None = None

    def get_terminal_state(
        self, pending: PendingDelivery, config: Config, now: int
    ) -> tuple[State, str] | None:
        """Return the terminal state and reason if `pending` must not be sent, otherwise None."""
        delivery = pending.delivery
        if self._journal.is_endpoint_disabled(delivery.endpoint, delivery.generation):
            return "disabled", "endpoint_disabled"
        return get_terminal_state(self.kinds[delivery.event.kind], delivery, config, now)

    def record_attempt(
        self,
        deliveries: Sequence[PendingDelivery],
        endpoint: Endpoint,
        result: SendResult,
        at: int,
        duration_seconds: float,
        batch_id: str | None,
    ) -> None:
        """Record `result` as one attempt of each of `deliveries`.

        All of them use the same retry jitter, so that their retries can be sent in one batch.
        """
        now, jitter_fraction, options, updates = clock.get_time_ms(), random(), endpoint.options, []
        for pending in deliveries:
            trigger = pending.delivery.trigger
            count = pending.attempt_count = pending.attempt_count + 1
            state, reason, next_at = get_retry_decision(
                self.kinds[endpoint.kind], trigger, count, result, now, jitter_fraction, options.retry_delays
            )
            if state == "pending" and (
                terminal_state := self.get_terminal_state(pending, self._config_cache.config, at)
            ):
                (state, reason), next_at = terminal_state, None
            attempt = Attempt(
                trigger="retry" if count > 1 and trigger == "event" else trigger,
                duration_ms=int(duration_seconds * 1000),
                status=result.status,
                error=result.error,
                peer=result.peer,
                response_body=result.response_body,
                is_exempt_host=result.is_exempt_host,
                format=options.body_format,
                batch_id=batch_id,
            )
            updates.append((pending, build_update(pending, at, state, reason, next_at, attempt)))
        if batch_id:
            counted_update = max((update for _, update in updates), key=_rank_for_health)
            for _, update in updates:
                update.is_counted = update is counted_update
        for pending, update in updates:
            if self.handover:
                self.handover.record_result(update)
            else:
                self._pending.record_update(pending, update, can_expedite=not result.retry_after)
            self.metrics.record_attempt(pending.delivery, update, result)

    def record_invalid(self, pending: PendingDelivery, reason: str) -> None:
        """End `pending` as dead, because no request can be built for it."""
        log.error(
            "cannot build a request", delivery=pending.delivery.id, endpoint=pending.endpoint.internal_id
        )
        self._pending.end_unsent(pending, "dead", reason)

    def record_no_attempt(self, deliveries: Sequence[PendingDelivery], should_requeue: bool) -> None:
        """Keep `deliveries` pending without counting an attempt.

        A delivery returns to its in-memory queue if `should_requeue` is True and its endpoint's options have
        not changed. Otherwise it moves to the backlog.
        """
        for pending in reversed(deliveries):
            if self.handover:
                self.handover.record_result(None)
            elif should_requeue and pending.options_version == pending.endpoint.options_version:
                self._pending.requeue_delivery(pending)
            else:
                self._pending.defer_delivery(pending)
