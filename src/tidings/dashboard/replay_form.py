"""Reads the replay forms. A form starts a replay only after a preview with the same field values."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from hashlib import sha256
from typing import Annotated

import msgspec
from msgspec import Meta

from tidings.control.models import Query
from tidings.core.errors import RequestError
from tidings.dashboard import forms
from tidings.dashboard.context import RequestContext

SELECTOR_NAMES = "project", "organization", "endpoint", "event", "type", "rate"
_VISIBLE_NAMES = *SELECTOR_NAMES, "hours", "since", "until", "backfill", "states"
_TIME_LABELS = {"since": "From", "until": "To"}


class _Period(Query):
    hours: Annotated[int, Meta(ge=1, le=24 * 3650)] = 24


@dataclass(frozen=True)
class ReplayForm:
    context: RequestContext

    @property
    def fingerprint(self) -> str:
        """A hash of the visible fields. A preview stores it in the hidden field `fingerprint`."""
        values = [self.context.form.getall(name, []) for name in _VISIBLE_NAMES]
        return sha256(msgspec.json.encode(values)).hexdigest()

    @property
    def has_changed(self) -> bool:
        """True if Start was pressed, but the fields have changed since the preview."""
        is_start_pressed = "start" in self.context.request.query
        return is_start_pressed and self.context.get_field("fingerprint") != self.fingerprint

    @property
    def should_start_job(self) -> bool:
        return "start" in self.context.request.query and not self.has_changed

    def read_members(self) -> dict[str, object]:
        """Return the request members that the tenant's form and the operator's form share."""
        members: dict[str, object] = {"backfill": "backfill" in self.context.form}
        if self.should_start_job:
            # Reuse the previewed times, because the defaults depend on the current time.
            return members | {
                "since": self.context.get_field("previewed_since"),
                "until": self.context.get_field("previewed_until"),
                "previewToken": self.context.get_field("preview_token"),
            }
        hours = forms.parse_fields(_Period, dict(self.context.form)).hours
        since = self._read_time("since") or datetime.now(UTC) - timedelta(hours=hours)
        until = self._read_time("until")
        if since > (until or datetime.now(UTC)):
            raise RequestError("INVALID_REQUEST", "From must be before To, or before now if To is empty.")
        return members | {"since": since, "until": until}

    def _read_time(self, name: str) -> datetime | None:
        """Parse the `datetime-local` field `name`.

        `script.js` sets the field `<name>_offset` to the browser's UTC offset, in minutes.
        """
        if not (text := self.context.get_field(name)):
            return None
        try:
            offset = timedelta(minutes=int(self.context.get_field(f"{name}_offset") or 0))
            return datetime.fromisoformat(text).replace(tzinfo=timezone(offset))
        except ValueError, OverflowError:
            raise RequestError(
                "INVALID_REQUEST", f"{_TIME_LABELS[name]} must be a date and a time."
            ) from None
