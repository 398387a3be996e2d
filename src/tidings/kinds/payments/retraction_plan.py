"""Decides what a retraction changes in one stream: a direct payment, or a parent and its transfers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tidings.core.events import Event, RecordOutcome
from tidings.core.records import RecordOrigin
from tidings.kinds.payments.event_types import CANCELLED, COMPLETED
from tidings.kinds.payments.payment_history import EventPredicate, PaymentHistory
from tidings.kinds.payments.record import Observation
from tidings.kinds.payments.reducer import RETRACTION_IN_PROGRESS
from tidings.kinds.payments.retraction import PaymentChange
from tidings.kinds.payments.state import PaymentState, compute_fingerprint
from tidings.kinds.payments.state_machine import PAYMENT_ENDED, REPEATED_TYPE, VERIFIED_TYPES
from tidings.kinds.payments.timeline import (
    Entry,
    build_timeline,
    get_leg_payment_id,
    get_origin,
    list_required_origins,
)


class RevertedPayment(NamedTuple):
    id: str
    is_released: bool  # True if no event remains, so a new record can set another policy, network or parent
    outcomes: list[RecordOutcome]  # for the reverted or suppressed records that yielded no event


class StreamHistory:
    """A stream's state, together with the history of its payments.

    `events` and `outcomes` are keyed by payment id, and each sequence in `events` is in version order. Both
    mappings must include the root payment, and every transfer that has a retracted event or caused a
    retracted event of the root. They must also include the first transfer if it is closed or has been rolled
    back. Other payments are ignored.
    """

    def __init__(
        self,
        root_id: str,
        state: PaymentState,
        events: Mapping[str, Sequence[Event]],
        outcomes: Mapping[str, Sequence[RecordOutcome]],
        transfer_ids: Mapping[bytes, str],
    ) -> None:
        """`transfer_ids` maps fingerprints to payment ids."""
        self.root_id, self.state = root_id, state
        routes = {
            transfer.id: (leg, len(state.transfers))
            for leg, transfer in enumerate(state.transfers, 1)
            if transfer
        }
        transfers = state.get_all_transfers()
        root_events = events.get(root_id, ())
        derived: dict[bytes, list[Event]] = {fingerprint: [] for fingerprint in transfers}
        for event in root_events if transfers else ():
            if (leg_id := get_leg_payment_id(event)) and compute_fingerprint(leg_id) in derived:
                derived[compute_fingerprint(leg_id)].append(event)
        derived_ids = {event.id for parent_events in derived.values() for event in parent_events}
        root_timeline = build_timeline(root_events, outcomes.get(root_id, ()), derived_ids, ())
        self._members = [PaymentHistory(root_id, state.payment, None, root_timeline)]
        for fingerprint, payment in sorted(transfers.items()):  # the same order before and after a rollback
            if id_ := transfer_ids.get(fingerprint):
                timeline = build_timeline(
                    events.get(id_, ()), outcomes.get(id_, ()), set(), derived[fingerprint]
                )
                self._members.append(PaymentHistory(id_, payment, routes.get(fingerprint), timeline))

    def find_dependent_events(self, is_selected: EventPredicate) -> list[Event]:
        """Return the unselected events that must be retracted together with the selected ones.

        The result includes every event that came from the same record as a selected event. If a transfer's
        COMPLETED event is retracted, the result also includes the parent's derived COMPLETED event.
        """
        events = [entry.event for member in self._members for entry in member.timeline if entry.event]
        origins = {get_origin(event) for event in events if is_selected(event)}
        dependent = {event.id: event for event in events if get_origin(event) in origins}
        root, *transfers = self._members
        if any(event.id in dependent for transfer in transfers for event in _find_completions(transfer)):
            derived_ids = {entry.event.id for entry in root.effective if entry.event and entry.is_derived}
            dependent |= {event.id: event for event in _find_completions(root) if event.id in derived_ids}
        return [event for event in dependent.values() if not is_selected(event)]

    def list_required_origins(self, is_retracted: EventPredicate) -> set[RecordOrigin]:
        """Return the origins of the records that `plan_changes` needs in `observations`."""
        origins = set()
        for member in self._members:
            retained = member.effective[: member.count_retained(is_retracted)]
            if len(retained) < len(member.effective) or self._find_closure_candidates(member, is_retracted):
                origins |= list_required_origins(retained)
        return origins

    def _find_closure_candidates(self, member: PaymentHistory, is_retracted: EventPredicate) -> list[Entry]:
        """Return the trailing entries of `member` whose records may have closed it without any event.

        The result is empty unless `member` is a closed first transfer. If that transfer is already CANCELLED,
        a closure (a proven cancellation) yields an event only for the parent. The parent's event is also
        suppressed if an earlier event has cancelled or ended the parent. An entry is a candidate if that
        earlier event is retracted.
        """
        if not (member.is_first_transfer and member.payment.is_closed):
            return []
        root, candidates = self._members[0], []
        reverted = root.effective[root.count_retained(is_retracted) :]
        for entry in reversed(member.effective[: member.count_retained(is_retracted)]):
            if entry.outcome is None:
                break
            if entry.outcome.reason == REPEATED_TYPE.reason and (
                (reverted and entry.position > reverted[0].position)
                or any(map(entry.is_reverted_by, root.payment.reversions))
            ):
                candidates.append(entry)
        return candidates

    def _list_retained_entries(
        self,
        member: PaymentHistory,
        is_retracted: EventPredicate,
        observations: Mapping[RecordOrigin, Observation],
    ) -> list[Entry]:
        """Return the entries of `member` that stay applied after the retraction.

        A suppressed closure is reverted if the parent's event that suppressed it is retracted.
        """
        retained = member.effective[: member.count_retained(is_retracted)]
        if candidates := self._find_closure_candidates(member, is_retracted):
            for index, entry in enumerate(retained):
                if (observation := observations.get(entry.origin)) and observation.is_proven_closure:
                    return retained[:index] if entry in candidates else retained
        return retained

    def plan_changes(
        self, is_retracted: EventPredicate, observations: Mapping[RecordOrigin, Observation]
    ) -> list[PaymentChange]:
        """Return the changes that the state still needs. The list is empty once they have been applied."""
        plans, root = [], self._members[0]
        is_root_open = not root.payment.is_ended
        for member in self._members:
            if not member.payment.is_sealed:
                retained = self._list_retained_entries(member, is_retracted, observations)
                needs_rollback = len(retained) < len(member.effective)
                rollback = member.build_rollback(retained, observations) if needs_rollback else None
                plans.append((member, retained, rollback))
                if member.is_first_transfer and rollback and rollback.milestone != CANCELLED:
                    is_root_open = root.payment.type not in VERIFIED_TYPES
        changes = []
        for member, retained, rollback in plans:
            used_ids = {
                entry.record_id
                for entry in retained
                if not ((event := entry.event or entry.parent_event) and is_retracted(event))
                # If the parent is no longer ended, free the ids of its records that were suppressed with
                # PAYMENT_ENDED. If a closure ended the parent without an event, no rollback frees those ids.
                and not (member is root and is_root_open and _is_suppressed_by_end(entry))
            }
            unused_ids = {entry.record_id for entry in member.timeline} - used_ids
            fingerprints = sorted(compute_fingerprint(id_) for id_ in unused_ids if id_)
            freed_ids = [value for value in fingerprints if value in member.payment.recent_ids]
            if freed_ids or rollback:
                changes.append(PaymentChange(compute_fingerprint(member.id), freed_ids, rollback))
        return changes

    def list_reverted_payments(self, is_selected: EventPredicate) -> Iterator[RevertedPayment]:
        """Yield each payment in which a rollback has reverted a selected event or an effect of one."""
        root = self._members[0]
        selected = {member.id: member.list_selected_reversions(is_selected) for member in self._members}
        all_selected = [reversion for reversions in selected.values() for reversion in reversions]
        for member in self._members:
            reversions = selected[member.id] + [
                reversion
                for reversion in member.payment.reversions
                if reversion.first_version > reversion.last_version  # reverted a closure but no event
                and any(parent.start <= reversion.start <= parent.end for parent in selected[root.id])
            ]
            is_open_root = member is root and not root.payment.is_ended
            outcomes = [
                entry.outcome
                for entry in member.timeline
                if entry.outcome
                and (
                    any(map(entry.is_reverted_by, reversions))
                    or (
                        is_open_root
                        and _is_suppressed_by_end(entry)
                        and any(map(entry.is_reverted_by, all_selected))
                    )
                    or (
                        reversions
                        and entry.outcome.reason == RETRACTION_IN_PROGRESS.reason
                        and entry.position > reversions[-1].end
                    )
                )
            ]
            if reversions or outcomes:
                yield RevertedPayment(member.id, member.payment.is_sealed, outcomes)


def _is_suppressed_by_end(entry: Entry) -> bool:
    return entry.outcome is not None and entry.outcome.reason == PAYMENT_ENDED.reason


def _find_completions(member: PaymentHistory) -> list[Event]:
    return [entry.event for entry in member.effective if entry.event and entry.event.type == COMPLETED]
