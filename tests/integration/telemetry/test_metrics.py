"""The metrics that alerts depend on are served and updated."""

import asyncio
import signal

from prometheus_client.parser import text_string_to_metric_families

from tests.support import fault_injection
from tests.support.waiting import wait_until
from tidings.kafka.topology import STAGE_TOPICS

DAY_SECONDS = 86400


async def get_metric(run, name, **labels):
    async with run.engine.session.get(f"{run.base_url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    return next((sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)), None)


async def wait_for_metric(run, name, condition, **labels):
    async def is_satisfied():
        value = await get_metric(run, name, **labels)
        return value is not None and condition(value)

    await wait_until(is_satisfied, interval=0.2)


async def check_failure_metrics(run, tenant, receiver):
    """Make one message endpoint fail with a waiting retry, and another respond 410 Gone."""
    assert await get_metric(run, "tidings_dead_deliveries_total", profile="messages") == 0
    await asyncio.gather(
        *(
            tenant.create_message_endpoint(receiver.create_endpoint(response))
            for response in ((503, {"Retry-After": "3600"}), 410)
        )
    )
    await run.engine.publish("messages", tenant.build_message())
    await wait_for_metric(run, "tidings_dead_deliveries_total", lambda value: value == 1, profile="messages")
    await wait_for_metric(run, "tidings_backlog_deliveries", lambda value: value == 1)
    for state in "failing", "disabled":
        await wait_for_metric(
            run, "tidings_endpoints", lambda value: value == 1, profile="messages", state=state
        )
        assert await get_metric(run, "tidings_endpoints", profile="audit", state=state) == 0
    status = await run.engine.operator.get("/admin/v1/status")
    assert (status["failingEndpoints"], status["autoDisabledEndpoints"]) == (1, 1)


async def test_a_run_of_all_roles_reports_every_stage_including_a_suspended_one(new_engine, receiver):
    engine, mock_endpoint = await new_engine(partitions=1), receiver.create_endpoint(500)
    await fault_injection.configure_topic(engine, "deliveries", {"retention.ms": str(2 * DAY_SECONDS * 1000)})
    run = await engine.start()
    assert await get_metric(run, "tidings_attempts_total", outcome="delivered") == 0
    assert await get_metric(run, "tidings_rejects_total") == 0
    tenant = await engine.create_tenant()
    await tenant.create_message_endpoint(mock_endpoint)
    await engine.produce("messages", tenant.build_message(), b"not JSON")
    await wait_for_metric(run, "tidings_attempts_total", lambda value: value == 1, outcome="refused")
    await wait_for_metric(run, "tidings_attempts_total", lambda value: value == 1, outcome="delivered")
    await wait_for_metric(run, "tidings_delivery_latency_seconds_count", lambda value: value == 1)
    await wait_for_metric(run, "tidings_rejects_total", lambda value: value == 1)
    assert await get_metric(run, "tidings_oldest_due_seconds") is not None
    await check_failure_metrics(run, tenant, receiver)
    for stage in STAGE_TOPICS:
        retention_seconds = (2 if "deliveries" in STAGE_TOPICS[stage] else 30) * DAY_SECONDS
        await wait_for_metric(run, "tidings_stage_lag_seconds", lambda value: value < 6, stage=stage)
        await wait_for_metric(
            run,
            "tidings_retention_headroom_seconds",
            lambda value, limit=retention_seconds: limit - 6 < value <= limit,
            stage=stage,
        )

    [projector] = run.get_workers("projector")
    projector.send_signal(signal.SIGSTOP)
    await wait_for_metric(run, "tidings_stage_lag_seconds", lambda value: value > 7, stage="projector")
    await wait_for_metric(
        run,
        "tidings_retention_headroom_seconds",
        lambda value: value < 2 * DAY_SECONDS - 7,
        stage="projector",
    )
    await wait_for_metric(run, "tidings_stage_lag_seconds", lambda value: value < 6, stage="sequencer")
    projector.send_signal(signal.SIGCONT)
    await wait_for_metric(run, "tidings_stage_lag_seconds", lambda value: value < 6, stage="projector")


async def test_a_standalone_housekeeper_reports_stages_that_are_not_running(new_engine):
    engine = await new_engine(partitions=1)
    await engine.db.execute("update checkpoints set watermark = now_ms() - 3600000 where stage = 'sender'")
    await engine.produce("audit", {})
    await fault_injection.expire_records(engine, "audit")
    run = await engine.start("housekeeper")
    await wait_for_metric(
        run, "tidings_retention_headroom_seconds", lambda value: value == 0, stage="sequencer"
    )
    lag = await get_metric(run, "tidings_stage_lag_seconds", stage="sender")
    headroom = await get_metric(run, "tidings_retention_headroom_seconds", stage="sender")
    assert 3600 <= lag < 3800
    assert abs(30 * DAY_SECONDS - lag - headroom) < 60
    await wait_for_metric(run, "tidings_stage_lag_seconds", lambda value: value > lag, stage="sender")


async def test_a_standalone_sender_reports_attempts_and_the_oldest_due_delivery(new_engine, receiver):
    engine, mock_endpoint = await new_engine(partitions=1), receiver.create_endpoint()
    run = engine.spawn("sender")
    await engine.start("api", "sequencer", "fanout")
    tenant = await engine.create_tenant()
    await tenant.create_message_endpoint(mock_endpoint, rateLimit=20)
    await run.wait_until_ready()
    assert await get_metric(run, "tidings_oldest_due_seconds") == 0
    await engine.produce("messages", *[tenant.build_message()] * 2000)  # which overflow into the backlog
    await wait_until(lambda: get_metric(run, "tidings_oldest_due_seconds"))
    await wait_for_metric(run, "tidings_attempts_total", lambda value: value > 0, outcome="delivered")
    await wait_for_metric(run, "tidings_delivery_latency_seconds_sum", lambda value: value > 0)
