"""`tidings status`: the lag of stages and sources, failing endpoints and backlogs. Reads only PostgreSQL."""

from collections import Counter
from typing import Annotated, get_args

from msgspec import Meta

from tidings.control.history import status_queries
from tidings.control.lag import get_watermark_lag_seconds
from tidings.control.models import Response, format_time
from tidings.control.sources.models import SourceStatus
from tidings.control.sources.service import list_source_statuses
from tidings.core import clock
from tidings.core.events import State
from tidings.core.ids import get_id_timestamp
from tidings.kafka.topology import STAGE_TOPICS
from tidings.runtime import Runtime
from tidings.storage import checkpoints, endpoints, pauses

MAX_BACKLOGS = 10
MAX_COUNTED_DELIVERIES = 5000  # this limit keeps the query time independent of the size of history


class StageLag(Response):
    name: str
    as_of: Annotated[str | None, Meta(description="The stage's watermark. Null if the stage has never run.")]
    lag_seconds: Annotated[float | None, Meta(description="An idle stage lags by up to about 4 seconds.")]


class Backlog(Response, kw_only=True):
    endpoint_id: str
    owner: str
    origin: str
    size: int
    due_at: Annotated[str, Meta(description="The earliest due time in the backlog.")]
    paused: bool
    last_status: int | None
    last_error: str | None


class Pause(Response):
    scope: Annotated[str, Meta(description="`all`, `project:ID` or `endpoint:ID`.")]
    since: str


class Status(Response):
    at: Annotated[str, Meta(description="When this status was read.")]
    failing_endpoints: int
    auto_disabled_endpoints: int
    stages: list[StageLag]
    sources: list[SourceStatus]
    backlogs: list[Backlog]
    pauses: list[Pause]
    deliveries: Annotated[
        dict[State, int], Meta(description="Counts of the latest 5,000 deliveries, by state.")
    ]
    deliveries_since: Annotated[str | None, Meta(description="The time of the oldest counted delivery.")]


async def get_status(runtime: Runtime) -> Status:
    pool = runtime.pool
    watermarks, now = await checkpoints.get_stage_watermarks(pool), clock.get_time_ms()
    active_pauses = await pauses.list_active_pauses(pool)
    state_counts = await status_queries.count_latest_states(pool, MAX_COUNTED_DELIVERIES)
    endpoint_counts = Counter[str]()
    for (_, state), count in (await endpoints.count_unhealthy_endpoints(pool)).items():
        endpoint_counts[state] += count
    return Status(
        at=clock.format_rfc3339(now),
        failing_endpoints=endpoint_counts["failing"],
        auto_disabled_endpoints=endpoint_counts["disabled"],
        stages=[
            StageLag(
                name,
                format_time(watermark := watermarks.get(name)),
                watermark and get_watermark_lag_seconds(watermark, now),
            )
            for name in STAGE_TOPICS
        ],
        sources=await list_source_statuses(pool),
        backlogs=[
            Backlog(
                endpoint_id=row["id"],
                owner=row["owner"],
                origin=row["origin"],
                size=row["size"],
                due_at=clock.format_rfc3339(row["due_at"]),
                paused=row["paused"],
                last_status=row["last_status"],
                last_error=row["last_error"],
            )
            for row in await status_queries.list_largest_backlogs(pool, MAX_BACKLOGS)
        ],
        pauses=[Pause(row["name"], clock.format_rfc3339(row["created_at"])) for row in active_pauses],
        deliveries=dict.fromkeys(get_args(State), 0) | {row["state"]: row["count"] for row in state_counts},
        deliveries_since=format_time(
            min((get_id_timestamp(row["first"]) for row in state_counts), default=None)
        ),
    )
