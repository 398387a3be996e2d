"""Roles that are stopped, killed, frozen or rebalanced. The tests share one engine and leave it running."""

import asyncio
import time
from collections import Counter

import pytest

from tests.support.engine import Engine
from tests.support.receiver import HANG
from tests.support.signals import restart_worker, suspend_processes
from tests.support.waiting import wait_until
from tidings.supervisor import ROLES


@pytest.fixture(scope="module")
async def engine(servers, receiver):
    async with Engine(servers, receiver, message_retry_delays="3,3") as dedicated_engine:
        await dedicated_engine.start(*ROLES)
        yield dedicated_engine


class MessageStream:
    """Publishes numbered messages inside the `async with` block, and verifies their delivery on exit."""

    def __init__(self, engine):
        self.engine, self.mock_endpoint, self._batch_count, self._is_publishing = (
            engine,
            engine.receiver.create_endpoint(),
            0,
            True,
        )

    async def __aenter__(self):
        self._tenant = await self.engine.create_tenant()
        self.endpoint = await self._tenant.create_message_endpoint(self.mock_endpoint)
        self._publish_task = asyncio.create_task(self._publish_batches())
        await self.mock_endpoint.wait_for_requests(50)
        return self

    async def _publish_batches(self):
        while self._is_publishing:
            self._batch_count += 1
            records = [
                self._tenant.build_message(key=f"k{index}", data=self._batch_count) for index in range(10)
            ]
            await asyncio.gather(self.engine.produce("messages", *records), asyncio.sleep(0.1))

    async def wait_for_progress(self):
        next_batch_number = self._batch_count + 1
        await self.mock_endpoint.wait_for_requests(
            10, where=lambda request: request.json["data"] == next_batch_number
        )

    async def __aexit__(self, exception_type, *_):
        self._is_publishing = False
        await self._publish_task
        if not exception_type:
            query = "select count(*) = $2 from deliveries where endpoint = $1 and state = 'delivered'"
            await wait_until(
                lambda: self.engine.db.fetchval(query, self.endpoint["id"], 10 * self._batch_count)
            )
            requests = self.mock_endpoint.requests
            assert len({request.body for request in requests}) == 10 * self._batch_count
            assert all(request.json["sequence"] == request.json["data"] for request in requests)
            assert not await count_failed_attempts(self.engine, self.endpoint)


def get_duplicate_ids(mock_endpoint):
    return {
        id_
        for id_, request_count in Counter(request.id for request in mock_endpoint.requests).items()
        if request_count > 1
    }


async def count_failed_attempts(engine, endpoint):
    query = """select count(*) from attempts a join deliveries d using (id)
        where d.endpoint = $1 and a.status is distinct from 200"""
    return await engine.db.fetchval(query, endpoint["id"])


async def start_hanging_request(engine, kind="messages"):
    tenant, mock_endpoint = await engine.create_tenant(), engine.receiver.create_endpoint(HANG)
    is_audit = kind == "audit"
    endpoint = await (tenant.create_audit_webhook if is_audit else tenant.create_message_endpoint)(
        mock_endpoint
    )
    await engine.publish(kind, tenant.build_audit_record() if is_audit else tenant.build_message())
    await mock_endpoint.wait_for_requests()
    return tenant, endpoint, mock_endpoint


async def test_a_graceful_stop_completes_in_flight_requests_and_retries_only_those_that_time_out(engine):
    async with MessageStream(engine) as stream:
        slow_tenant, slow_endpoint, slow_mock = await start_hanging_request(engine)
        hanging_tenant, hanging_endpoint, hanging_mock = await start_hanging_request(engine, "audit")
        restart_task = asyncio.create_task(restart_worker(engine.runs[0], "sender", "terminate"))
        # The audit request times out after 5 s, and the message request would after 15 s.
        await wait_until(lambda: not hanging_mock.hanging_count)
        slow_mock.release()
        await restart_task
        await stream.wait_for_progress()
    [completed] = await slow_tenant.wait_for_deliveries(slow_endpoint, "delivered", 1)
    assert (len(slow_mock.requests), completed["attempts"]) == (1, 1)
    [retried] = await hanging_tenant.wait_for_deliveries(hanging_endpoint, "delivered", 1)
    assert (len(hanging_mock.requests), retried["attempts"]) == (2, 2)
    assert not get_duplicate_ids(stream.mock_endpoint)


async def test_a_rebalance_repeats_no_completed_request(engine):
    async with MessageStream(engine) as stream:
        second_run = await engine.start("sender", "sequencer")
        await stream.wait_for_progress()
        assert await second_run.stop() == 0
        await stream.wait_for_progress()
    assert not get_duplicate_ids(stream.mock_endpoint)


async def test_sigkill_repeats_only_requests_missing_from_the_journal(engine):
    async with MessageStream(engine) as stream:
        [sender] = engine.runs[0].get_workers("sender")
        with suspend_processes(sender):
            journal = b"".join(await engine.read_records("attempts")).decode()
            sender.kill()
        await stream.wait_for_progress()
    assert stream.mock_endpoint.requests[0].id in journal
    assert not [id_ for id_ in get_duplicate_ids(stream.mock_endpoint) if id_ in journal]
    assert len(get_duplicate_ids(stream.mock_endpoint)) <= 256


async def test_retries_continue_after_a_restart_without_other_traffic_and_keep_the_attempt_limit(
    engine, receiver
):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(default_response=500)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message())
    await mock_endpoint.wait_for_requests()
    await restart_worker(engine.runs[0], "sender", "terminate")
    [delivery] = await tenant.wait_for_deliveries(endpoint, "dead", 1)
    first, second, third = mock_endpoint.requests
    assert delivery["attempts"] == 3
    assert min(second.at - first.at, third.at - second.at) >= 3


async def test_a_new_endpoint_gets_its_events_while_the_projector_is_stopped(engine, receiver):
    with suspend_processes(*engine.runs[0].get_workers("projector")):
        tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
        await tenant.create_payment_webhook(mock_endpoint)
        await engine.publish("payments", tenant.build_payment())
        await mock_endpoint.wait_for_requests()


async def test_a_timeout_while_the_sender_is_frozen_counts_no_attempt(engine):
    tenant, endpoint, mock_endpoint = await start_hanging_request(engine, "audit")
    with suspend_processes(*engine.runs[0].get_workers("sender")):
        await wait_until(lambda: time.time() > mock_endpoint.requests[0].at + 5)  # the request's timeout
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    assert not await count_failed_attempts(engine, endpoint)


async def test_a_stale_owners_open_checkpoint_transaction_does_not_block_the_next_owner(engine):
    async with engine.db.acquire() as stale_connection:
        await stale_connection.execute("begin; select from checkpoints where stage = 'sequencer' for update")
        age_query = "select clock_timestamp() - now() > interval '3 seconds'"
        await wait_until(lambda: stale_connection.fetchval(age_query))
        await restart_worker(engine.runs[0], "sequencer", "kill")
        with pytest.raises(Exception, match="connection"):
            await stale_connection.execute("commit")


@pytest.mark.slow
@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
async def test_restarting_every_role_in_turn_under_load_loses_nothing(engine, stop_method):
    async with MessageStream(engine) as stream:
        for role in ROLES:
            await restart_worker(engine.runs[0], role, stop_method)
            await stream.wait_for_progress()
    assert stop_method == "kill" or not get_duplicate_ids(stream.mock_endpoint)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["sequencer", "fanout", "sender", "projector"])
async def test_an_owner_frozen_past_its_session_timeout_is_replaced_and_resumes_safely(engine, role):
    second_run, watermark_query = (
        await engine.start(role),
        "select min(watermark) > $2 from checkpoints where stage = $1",
    )
    async with MessageStream(engine) as stream:
        with suspend_processes(*engine.runs[0].get_workers(role)):
            frozen_at = int(time.time() * 1000)
            await wait_until(lambda: engine.db.fetchval(watermark_query, role, frozen_at))
            await stream.wait_for_progress()
        await stream.wait_for_progress()
        await second_run.stop()
        await stream.wait_for_progress()


@pytest.mark.slow
async def test_healthz_fails_for_a_stalled_role_and_a_metric_reports_its_lag(engine):
    async def get_unhealthy_roles():
        response = await engine.operator.call("GET", "/healthz")
        return response.status == 503 and response.json["roles"]

    async def is_lag_reported():
        page = (await engine.operator.call("GET", "/metrics")).body.decode()
        lines = [
            line for line in page.splitlines() if line.startswith('tidings_stage_lag_seconds{stage="proj')
        ]
        return lines and float(lines[0].split()[-1]) > 10

    async def is_healthy():
        return not await get_unhealthy_roles()

    await wait_until(is_healthy)
    [projector] = engine.runs[0].get_workers("projector")
    async with MessageStream(engine):
        projector.suspend()
        try:
            assert "no progress" in (await wait_until(get_unhealthy_roles))["projector"]
            await wait_until(is_lag_reported)
        finally:
            projector.resume()
    await wait_until(is_healthy)


@pytest.mark.slow
async def test_100_000_events_for_a_hanging_endpoint_go_to_the_backlog_and_not_into_memory(engine, receiver):
    tenant, hanging_mock, healthy_mock = (
        await engine.create_tenant(),
        receiver.create_endpoint(default_response=HANG),
        receiver.create_endpoint(),
    )
    other_tenant = await engine.create_tenant()
    await asyncio.gather(
        tenant.create_message_endpoint(hanging_mock), other_tenant.create_message_endpoint(healthy_mock)
    )
    await engine.produce(
        "messages", *[tenant.build_message(data="x" * 1000)] * 100_000, other_tenant.build_message()
    )
    await healthy_mock.wait_for_requests(timeout=180)
    await wait_until(lambda: engine.db.fetchval("select count(*) > 99000 from backlog"), interval=1)
    assert engine.runs[0].get_workers("sender")[0].memory_info().rss < 200e6
