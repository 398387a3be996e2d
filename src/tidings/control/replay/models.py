"""The requests and responses of replays."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import asdict

from tidings.control.history.selection import Selectors
from tidings.control.models import Name, Request, Response, Time
from tidings.core.events import State

ReplayableState = Literal["pending", "dead", "expired", "disabled", "skipped", "cancelled", "delivered"]
DEFAULT_STATES: tuple[ReplayableState, ...] = ("pending", "dead", "expired", "disabled", "skipped")
WAITING = "waiting"  # the outcome of a queued redelivery that has not been attempted and has not ended

Backfill = Annotated[
    bool, Meta(description="Also send the events from before an endpoint existed or subscribed to them.")
]
PreviewToken = Annotated[
    Name | None,
    Meta(description="A preview's token. Only deliveries that the preview counted are selected, once."),
]


class ReplayRequest(Selectors, kw_only=True):
    states: Annotated[tuple[ReplayableState, ...], Meta(min_length=1)] = DEFAULT_STATES
    rate: Annotated[
        Annotated[float, Meta(ge=0.001, le=1_000_000)] | None,
        Meta(description="The maximum number of deliveries per second."),
    ] = None
    backfill: Backfill = False
    preview_token: PreviewToken = None


class EndpointReplayRequest(Request):
    since: Time
    until: Annotated[Time | None, Meta(description="Default: now.")] = None
    backfill: Backfill = False
    preview: Annotated[bool, Meta(description="If true, only count the deliveries.")] = False
    preview_token: PreviewToken = None


class ReplayScope(Response, kw_only=True, omit_defaults=True):
    """The selectors of a replay. An id is `(deleted)` if its resource no longer exists."""

    organization: str | None = None
    project: str | None = None
    endpoint: str | None = None
    event: str | None = None
    type: str | None = None

    def describe(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in asdict(self).items() if value) or "all tenants"


class ReplayAuthor(Response):
    type: Literal["operator", "user", "key"]
    name: Annotated[
        str | None, Meta(description="A user's or key's id, or an operator's name. Null if hidden or erased.")
    ]

    def describe(self) -> str:
        return f"{self.type} {self.name}" if self.name and self.type != "operator" else self.name or self.type


class Replay(Response, kw_only=True):
    job_id: Annotated[str | None, Meta(description="Null in a preview.")]
    state: Annotated[
        Literal["preview", "running", "done", "cancelled"],
        Meta(description="`done` means that the job queues nothing more. `outcomes` has the results."),
    ]
    matched: int
    by_state: dict[State, int]
    backfilled: Annotated[
        int, Meta(description="Of `matched`, those that `backfill` adds, as `skipped`.")
    ] = 0
    withheld: Annotated[
        dict[str, int],
        Meta(description="Counts by reason of the selected deliveries that `matched` leaves out."),
    ]
    queued: int
    rate: float | None
    created_at: str
    since: Annotated[
        str, Meta(description="The requested start, or the start of retention if that is later.")
    ]
    until: str
    scope: ReplayScope
    states: tuple[ReplayableState, ...]
    backfill: bool
    author: Annotated[ReplayAuthor | None, Meta(description="Null in a preview.")]
    paused: Annotated[
        bool, Meta(description="True if an endpoint of a matched delivery is paused, and so gets nothing.")
    ]
    preview_token: Annotated[str | UnsetType, Meta(description="Only in a preview. Valid for an hour.")] = (
        UNSET
    )
    outcomes: Annotated[
        dict[str, int] | UnsetType,
        Meta(
            description="Counts of this job's runs by state. `waiting` is not yet attempted, `pending` has "
            "failed and will be retried, and `superseded` was replaced by a later replay or resend."
        ),
    ] = UNSET
    not_sent: Annotated[
        dict[str, int] | UnsetType,
        Meta(
            description="Counts by reason of the matched deliveries that the job did not queue, or whose run "
            "ended as `disabled`, `skipped`, `cancelled` or `expired`."
        ),
    ] = UNSET

    @property
    def is_active(self) -> bool:
        """True while the job is queueing or has unfinished redeliveries. `outcomes` must be set."""
        return self.state == "running" or not {WAITING, "pending"}.isdisjoint(self.outcomes or ())
