"""What the housekeeper reads to pace a replay: live traffic's latency, and the endpoints' due replays."""

from math import inf
from uuid import uuid4

from msgspec.structs import replace

from tests.support.replays import create_dead_deliveries
from tests.support.waiting import wait_until
from tidings.control.replay import job, live_latency, pacing
from tidings.core import clock
from tidings.core.config import Config
from tidings.storage.config_cache import load_config


async def load_endpoint(engine, endpoint):
    return (await load_config(engine.db, "Tidings", ["endpoints"])).endpoints[endpoint["id"]]


def build_config(*endpoints):
    """Return a configuration with only `endpoints`, so that other tests' traffic is ignored."""
    config = Config()
    for endpoint in endpoints:
        config.add_endpoint(endpoint)
    return config


async def test_live_deliveries_limit_the_rate_unless_an_option_delays_them(engine, receiver, monkeypatch):
    monkeypatch.setattr(live_latency, "ADJUSTMENT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(live_latency, "LIVE_WINDOW_MS", clock.MINUTE_MS)
    tenant, monitor = await engine.create_tenant(), live_latency.LiveLatencyMonitor()
    created = await tenant.create_message_endpoint(receiver.create_endpoint())
    endpoint = await load_endpoint(engine, created)

    async def refresh_rate(**options):
        config = build_config(replace(endpoint, options=replace(endpoint.options, **options)))
        return (await monitor.refresh_pacer(engine.db, config)).rate

    async def deliver_message(total_count, latency_ms):
        await engine.publish("messages", tenant.build_message())
        await tenant.wait_for_deliveries(created, "delivered", total_count)
        await engine.db.execute(
            """update deliveries d set at = $2 + (select log_append_time from events where id = d.event)
            where id = (select id from deliveries where endpoint = $1 order by id desc limit 1)""",
            endpoint.internal_id,
            latency_ms,
        )

    assert await refresh_rate() == inf
    await deliver_message(1, latency_ms=1)
    assert [await refresh_rate(ordered=True), await refresh_rate(rate_limit=5)] == [inf, inf]
    assert await refresh_rate() == pacing.MIN_RATE
    monitor._pacer.rate = 2000
    await deliver_message(2, latency_ms=1000)
    for _ in range(2):  # a sample counts once
        monitor._pacer.record_step(1_000_000, 0)  # so that the rate is not capped as unused
        assert await refresh_rate() == 2000 * pacing.MIN_REDUCTION_FACTOR


async def test_a_job_waits_only_while_every_endpoint_has_its_share_of_due_replays(
    engine, receiver, monkeypatch
):
    tenant = await engine.create_tenant()
    created, _ = await create_dead_deliveries(tenant, receiver, 3)
    await tenant.key.post(f"/v1/endpoints/{created['id']}/pause")
    await engine.operator.post("/admin/v1/replays", {"project": tenant.project, "yes": True})
    query = "select count(*) = 3 from backlog where endpoint = $1 and run = 1"
    await wait_until(lambda: engine.db.fetchval(query, created["id"]), interval=0.1)
    paused = await load_endpoint(engine, created)
    active = replace(paused, paused=False)

    async def is_waiting(max_due_count, *endpoints):
        monkeypatch.setattr(job, "MAX_DUE_REPLAYS", max_due_count)
        internal_ids = [endpoint.internal_id for endpoint in endpoints]
        config = build_config(*endpoints)
        return await job._are_all_backlogged(engine.db, internal_ids, config, clock.get_time_ms())

    assert await is_waiting(3, active)
    assert not await is_waiting(4, active)
    assert not await is_waiting(3, paused)
    assert not await is_waiting(3, replace(active, options=replace(active.options, ordered=True)))
    assert not await is_waiting(3, active, replace(active, internal_id=str(uuid4())))
    assert not await is_waiting(3)
