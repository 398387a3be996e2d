"""Counts the results of a replay job's deliveries.

A run is one series of attempts of a delivery. Run 0 is the original, and each replay or resend adds a run.
"""

from collections import Counter
from typing import NamedTuple

from tidings.control.replay.models import WAITING
from tidings.storage.pool import Db

_UNSENT_STATES = "disabled", "skipped", "cancelled", "expired"

# A null state means WAITING. Run 0 has no row in `runs`, so its state comes from `deliveries`.
_RESULTS_SQL = """
    select delivery, run, state, reason from runs where job = $1
    union all
    select i.delivery, i.run, case
        when r.run is not null then r.state
        when d.run = i.run and (d.state <> 'pending' or d.next_at > now_ms()) then d.state
        when d.run = i.run then null
        when exists (
            select from retry_attempts a where (a.id, a.run) = (d.id, i.run) and a.status between 200 and 299
        ) then 'delivered'
        else 'superseded'
    end, case when r.run is null then d.reason else r.reason end
    from replay_items i
        cross join lateral (select * from deliveries where id = i.delivery limit 1) d
        left join lateral (select * from runs where (delivery, run) = (i.delivery, i.run) limit 1) r on true
    where i.job = $1 and i.run is not null
"""


class Results(NamedTuple):
    outcomes: Counter[str]  # the runs, by state
    unsent_runs: Counter[str]  # the runs in _UNSENT_STATES, by reason
    withheld: Counter[str]  # the matched deliveries that have no run, by reason


async def count_results(db: Db, job_id: str) -> Results:
    rows = await db.fetch(
        f"""
        select case
            when coalesce(state, 'pending') = 'pending'
                and exists (select from runs where delivery = r.delivery and run > r.run offset 0)
                then 'superseded'
            else coalesce(state, '{WAITING}')
        end, reason, count(*)
        from ({_RESULTS_SQL}) r group by 1, 2
        union all
        select null, reason, count(*) from replay_items where job = $1 and run is null group by 2
        order by 1, 2
        """,
        job_id,
    )
    results = Results(Counter(), Counter(), Counter())
    for state, reason, count in rows:
        if state is None:
            results.withheld[reason] += count
            continue
        results.outcomes[state] += count
        if state in _UNSENT_STATES:
            results.unsent_runs[reason or state] += count
    return results
