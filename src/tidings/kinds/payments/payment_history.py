"""Holds one payment's state and timeline, and builds the rollback that reverts its last timeline entries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tidings.core.events import Event
from tidings.core.records import RecordOrigin
from tidings.kinds.payments.record import Observation
from tidings.kinds.payments.retraction import Rollback
from tidings.kinds.payments.state import Payment, Reversion
from tidings.kinds.payments.timeline import Entry, compute_state

type EventPredicate = Callable[[Event], bool]


@dataclass
class PaymentHistory:
    id: str
    payment: Payment
    route: tuple[int, int] | None  # (leg, legs) of a transfer
    timeline: list[Entry]

    def __post_init__(self) -> None:
        reversions = self.payment.reversions
        self.effective = [entry for entry in self.timeline if not any(map(entry.is_reverted_by, reversions))]
        self.versions = [entry.event.version or 0 for entry in self.timeline if entry.event]

    @property
    def is_first_transfer(self) -> bool:
        return self.route is not None and self.route[0] == 1

    def list_selected_reversions(self, is_selected: EventPredicate) -> list[Reversion]:
        """Return the reversions that cover a selected event."""
        selected = [
            entry
            for entry in self.timeline
            if (event := entry.event or entry.parent_event) and is_selected(event)
        ]
        return [r for r in self.payment.reversions if any(entry.is_reverted_by(r) for entry in selected)]

    def count_retained(self, is_retracted: EventPredicate) -> int:
        """Return how many `effective` entries remain after the trailing retracted events are removed."""
        retained_count = len(self.effective)
        # Revert nothing if the payment is sealed, or if `timeline` does not end at its current version.
        if self.payment.is_sealed or self.versions[-1:] != [self.payment.version]:
            return retained_count
        for index, entry in reversed(list(enumerate(self.effective))):
            if event := entry.event or entry.parent_event:
                if not is_retracted(event):
                    break
                retained_count = index
        return retained_count

    def is_history_complete(self) -> bool:
        """Return False if retention has deleted an event that was neither reverted nor erased."""
        missing_version = self.versions[0] - 1
        return (
            not missing_version
            or self.payment.erased_until > 0
            or any(
                r.first_version == 1 and r.last_version >= missing_version for r in self.payment.reversions
            )
        )

    def build_rollback(
        self, retained: list[Entry], observations: Mapping[RecordOrigin, Observation]
    ) -> Rollback:
        reverted, current = self.effective[len(retained) :], self.payment
        first_version = next(
            (entry.event.version or 0 for entry in reverted if entry.event), current.version + 1
        )
        if self.is_history_complete() and not any(entry.event for entry in retained):
            first_version = 1
        previous, milestone = compute_state(retained, observations, self.route)
        return Rollback(
            expected_version=current.version,
            expected_reversion_count=len(current.reversions),
            first_version=first_version,
            start=reverted[0].position,
            type=previous.type,
            is_ended=previous.is_ended,
            is_closed=previous.is_closed,
            uncertain_approval=previous.uncertain_approval,
            has_tracking_error=previous.has_tracking_error,
            authorization=previous.authorization,
            milestone=milestone,
        )
