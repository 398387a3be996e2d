"""Samples an endpoint's recent attempts for its chart. The query reads a bounded number of rows."""

from typing import NamedTuple

from tidings.control.auth.principals import Caller
from tidings.control.endpoints.service import require_readable_endpoint
from tidings.storage.delivery_search import MAX_SCANNED_ROWS
from tidings.storage.endpoints import Scope
from tidings.storage.history_reader import build_newest_first_clause

MAX_SAMPLED_DELIVERIES = 500
MAX_RETRIES_PER_DELIVERY = 20


class AttemptSample(NamedTuple):
    at: int
    succeeded: bool
    duration_ms: int


async def list_attempt_samples(caller: Caller, scope: Scope, endpoint_id: str) -> list[AttemptSample]:
    """Return the attempts of the endpoint's latest MAX_SAMPLED_DELIVERIES attempted deliveries.

    Only the latest MAX_SCANNED_ROWS deliveries are searched. For each delivery, only its latest
    MAX_RETRIES_PER_DELIVERY retries are included.
    """
    endpoint = await require_readable_endpoint(caller, scope, endpoint_id)
    rows = await caller.runtime.pool.fetch(
        f"""
        with latest as (
            select * from (
                select endpoint, id, at, status, duration_ms from deliveries
                where {build_newest_first_clause("$1::uuid")} limit {MAX_SCANNED_ROWS}
            ) d
            where at is not null or (select true from retry_attempts where id = d.id limit 1)
            order by endpoint desc, id desc limit $2
        )
        select at, status, duration_ms from latest where at is not null
        union all
        select a.* from latest d, lateral (
            select at, status, duration_ms from retry_attempts where id = d.id
            order by run desc, number desc limit $3
        ) a
        """,
        endpoint.internal_id,
        MAX_SAMPLED_DELIVERIES,
        MAX_RETRIES_PER_DELIVERY,
    )
    return [AttemptSample(at, 200 <= (status or 0) < 300, duration_ms) for at, status, duration_ms in rows]
