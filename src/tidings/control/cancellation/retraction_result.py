"""What a retraction reports."""

from typing import Annotated

from msgspec import Meta

from tidings.control.models import Response
from tidings.core import clock
from tidings.core.events import Outcome
from tidings.kinds.payments.retraction_plan import RevertedPayment
from tidings.kinds.payments.timeline import get_origin


class RetractedPayment(Response):
    project_id: str
    payment_id: str
    released: Annotated[
        bool,
        Meta(description="True if no event remains, so a new record can set its policy, network and parent."),
    ] = False


class UnappliedRecord(Response, kw_only=True):
    project_id: str
    payment_id: str
    id: str | None
    at: str
    partition: int
    offset: int
    outcome: Outcome
    reason: str


class RetractionResult(Response, kw_only=True):
    events: Annotated[int, Meta(description="The number of selected events.")] = 0
    dependent_events: Annotated[
        int, Meta(description="The number of composed payments' events that are retracted with them.")
    ] = 0
    payments: Annotated[
        list[RetractedPayment], Meta(description="The payments that return to an earlier state.")
    ] = []
    suppressed: Annotated[
        list[UnappliedRecord],
        Meta(description="Those payments' records since the retracted events. Their ids can be used again."),
    ] = []
    unresolved: Annotated[
        list[RetractedPayment],
        Meta(description="Transfers that keep their state, because Kafka no longer has their records."),
    ] = []

    def add_payment(self, project_id: str, payment: RevertedPayment) -> None:
        self.payments.append(RetractedPayment(project_id, payment.id, payment.is_released))
        for outcome in payment.outcomes:
            origin = get_origin(outcome)
            self.suppressed.append(
                UnappliedRecord(
                    project_id=project_id,
                    payment_id=payment.id,
                    id=outcome.record_id,
                    at=clock.format_rfc3339(origin.log_append_time),
                    partition=origin.partition,
                    offset=origin.offset,
                    outcome=outcome.outcome,
                    reason=outcome.reason,
                )
            )
