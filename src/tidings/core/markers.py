"""Markers: an operator's cancellations and erasures. A marker also applies to events not yet consumed."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

from msgspec import Struct, field

from tidings.core.events import Delivery, Event, State
from tidings.core.ids import hash_parts

ERASED = "erased"
AUDIT_KIND = "audit"
NO_ENDPOINT = ""  # pass this to `matches_event` to match only selections whose `endpoint` is None


@lru_cache(maxsize=1024)
def hash_identifier(text: str) -> str:
    """Return the hash that a marker stores instead of `text`, because markers outlive the erased data."""
    return hash_parts("marker", text).hex()


def escape_type_pattern(pattern: str) -> str:
    """Escape `pattern` for `fnmatch`, so that `*` is the only wildcard."""
    return re.sub(r"[?[]", r"[\g<0>]", pattern)


def unescape_type_pattern(pattern: str) -> str:
    return re.sub(r"\[([?[])]", r"\1", pattern)


class Selection(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """Selects records with a log append time from `since` to `until`. A None selector matches everything."""

    until: int
    since: int = 0
    owners: frozenset[str] | None = None  # hashed
    subjects: frozenset[str] | None = None  # hashed
    actor: str | None = None  # hashed
    endpoint: str | None = None  # the endpoint's `internal_id`
    event: str | None = None
    type: str | None = None  # an event type pattern, escaped by `escape_type_pattern`
    # `event_kind` is needed with `subjects`, because a payment id may equal a message key.
    event_kind: str | None = field(name="profile", default=None)

    def matches_record(
        self,
        id_: str,
        timestamp_ms: int,
        kind: str,
        owner: str | None,
        subject: str | None,
        actor: str | None,
    ) -> bool:
        """Return True if the record matches. The `endpoint` and `type` selectors are ignored."""
        return (
            self.since <= timestamp_ms <= self.until
            and self.event in (None, id_)
            and self.event_kind in (None, kind)
            # A rejected record can lack an owner. Such a record passes the `owners` check if `subjects` is
            # set.
            and (
                self.owners is None
                or (hash_identifier(owner) in self.owners if owner else bool(self.subjects))
            )
            and (self.subjects is None or hash_identifier(subject or "") in self.subjects)
            and (self.actor is None or hash_identifier(actor or "") == self.actor)
        )

    def matches_event(self, event: Event, endpoint: str) -> bool:
        """Return True if the delivery of `event` to `endpoint` matches every selector."""
        return (
            self.endpoint in (None, endpoint)
            and (self.type is None or fnmatchcase(event.type, self.type))
            and self.matches_record(
                event.id, event.log_append_time, event.kind, event.owner, event.subject, event.actor
            )
        )


class Marker(Selection, frozen=True, kw_only=True):
    """A cancellation, an erasure or a stop. A stop cancels the replay that was requested at `issued_at`."""

    id: str
    action: Literal["cancel", "erase", "stop"] = field(name="kind")
    issued_at: int
    # A withdrawn cancellation is replaced by a copy with `withdrawn_at` set and an earlier `until`.
    withdrawn_at: int | None = None
    # The hashed organization of an erased project. This field is not a selector.
    organization: str | None = None
    # True if the events were cancelled because their content is incorrect.
    is_retraction: bool = field(name="retract", default=False)
    # If set, selects only these event ids. They identify the events that depend on the retracted events.
    dependent_events: frozenset[str] | None = None
    # Set if a tenant cancelled a single delivery. The marker applies only up to this `Delivery.run`, so it
    # does not affect a later manual retry or replay.
    last_run: int | None = None

    @property
    def outcome(self) -> tuple[State, str]:
        if self.action == "stop":
            return "skipped", "replay_cancelled"  # a later replay selects skipped deliveries
        if self.last_run is not None:
            return "cancelled", "cancelled_by_tenant"
        return "cancelled", ERASED if self.action == "erase" else "cancelled_by_operator"

    @property
    def erases_tenants(self) -> bool:
        return self.action == "erase" and self.owners is not None and self.subjects is None

    def matches_event(self, event: Event, endpoint: str) -> bool:
        is_listed = self.dependent_events is None or event.id in self.dependent_events
        return is_listed and super().matches_event(event, endpoint)

    def terminates_delivery(self, delivery: Delivery) -> bool:
        if self.last_run is not None:
            return delivery.run <= self.last_run and self.matches_event(delivery.event, delivery.endpoint)
        if self.action == "stop" and (delivery.trigger, delivery.issued_at) != ("replay", self.issued_at):
            return False
        # Unless it is a retraction, a cancellation does not apply to a later manual retry or replay.
        if self.action == "cancel" and not self.is_retraction and delivery.issued_at > self.issued_at:
            return False
        return self.matches_event(delivery.event, delivery.endpoint)
