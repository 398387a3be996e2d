"""Set-up and waits that the replay tests share."""

from tests.support.waiting import wait_until
from tidings.core import clock

ALL_TIME = {"since": clock.format_rfc3339(0)}
RETRY_MUCH_LATER = 503, {"Retry-After": "3600"}  # a response that leaves its delivery waiting for a retry


async def create_dead_deliveries(tenant, receiver, count, **members):
    """Return an endpoint with `count` dead deliveries, and its mock, which responds with 200 from then on."""
    mock_endpoint = receiver.create_endpoint(default_response=500)
    endpoint = await tenant.create_message_endpoint(mock_endpoint, **members)
    await tenant.engine.publish(
        "messages", *[tenant.build_message(data={"n": index}) for index in range(count)]
    )
    await tenant.wait_for_deliveries(endpoint, "dead", count)
    mock_endpoint.default_response = 200
    mock_endpoint.requests.clear()
    return endpoint, mock_endpoint


async def wait_for_scheduled_retries(engine, endpoint, count, attempts=1):
    """Wait until `count` deliveries have failed `attempts` times, in both history and the backlog."""
    query = """select count(*) = $2 from backlog b join deliveries d using (id)
        where b.endpoint = $1 and b.attempts = $3 and d.next_at = b.due_at
            and exists (select from events where id = d.event)"""
    await wait_until(lambda: engine.db.fetchval(query, endpoint["id"], count, attempts), interval=0.1)


async def wait_for_job(api, job, outcomes):
    """Return the status of a tenant's `job`, once it has stopped queueing and has exactly `outcomes`."""
    status = {}

    async def has_outcomes():
        status.update(await api.get(f"/v1/replays/{job['jobId']}"))
        return status["state"] != "running" and status["outcomes"] == outcomes

    try:
        await wait_until(has_outcomes, interval=0.1)
    except AssertionError:
        raise AssertionError(f"expected the outcomes {outcomes}, but the job is {status}") from None
    return status
