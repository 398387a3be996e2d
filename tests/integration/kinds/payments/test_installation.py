"""Payment tests that need their own engine: no approved origin, a lagging stage, and retention."""

from itertools import pairwise

from tests.support.payment_webhooks import PaymentWebhook, get_event_names
from tests.support.tenants import Tenant
from tests.support.waiting import wait_until
from tidings.core import clock
from tidings.core.ids import get_id_timestamp
from tidings.housekeeper.retention import delete_expired_data
from tidings.runtime import open_runtime


async def test_an_event_not_yet_processed_reaches_the_endpoints_that_existed_once_activated(
    new_engine, receiver
):
    engine = await new_engine()
    await engine.start("api", "sequencer", "sender", "projector")
    tenant = await Tenant.create(engine)
    earlier = await PaymentWebhook.create(tenant, receiver.create_endpoint())
    await earlier.set_enabled(False)
    await engine.publish("payments", tenant.build_payment())
    later = await PaymentWebhook.create(tenant, receiver.create_endpoint())
    assert not (await tenant.key.get("/v1/webhooks"))["deliveryEnabled"]
    await engine.operator.post("/admin/v1/origins", {"origin": receiver.origin})
    assert (await tenant.key.get("/v1/webhooks"))["deliveryEnabled"]
    await earlier.set_enabled(True)

    await engine.start("fanout")
    await earlier.wait_for_delivery("delivered")
    assert (await later.wait_for_delivery("skipped"))["reason"] == "created_before_endpoint"
    assert later.mock_endpoint.requests == []


async def test_eight_attempts_are_retained_for_90_days_and_the_version_sequence_indefinitely(
    new_engine, receiver
):
    retry_delays = [0.01 * 2**exponent for exponent in range(7)]
    engine = await new_engine(payment_retry_delays=",".join(map(str, retry_delays)))
    engine.spawn("projector")
    await engine.start("api", "sequencer", "fanout", "sender")
    tenant = await engine.create_tenant()
    webhook = await PaymentWebhook.create(tenant, receiver.create_endpoint(*[500] * 8))
    await engine.publish("payments", tenant.build_payment(id="first"))
    dead = await webhook.wait_for_delivery("dead", attempts=8)
    gaps = [later.at - earlier.at for earlier, later in pairwise(webhook.mock_endpoint.requests)]
    assert all(gap >= delay - 0.001 for gap, delay in zip(gaps, retry_delays, strict=True))

    await engine.runs[0].stop()  # it writes to the daily partition that is about to be dropped
    async with open_runtime(engine.settings) as runtime:
        await delete_expired_data(runtime, get_id_timestamp(dead["id"]) + 90 * clock.DAY_MS)
        assert len(await webhook.list_attempts(dead)) == 8
        await delete_expired_data(runtime, clock.get_time_ms() + 92 * clock.DAY_MS)
    assert (await tenant.key.call("GET", f"/v1/deliveries/{dead['id']}")).status == 404
    assert (
        await engine.db.fetchval("select (select count(*) from attempts) + (select count(*) from events)")
        == 0
    )

    [sequencer] = engine.runs[1].get_workers("sequencer")
    sequencer.terminate()  # forces it to resume from the stored state
    await wait_until(lambda: not sequencer.is_running())
    await engine.publish("payments", tenant.build_payment(type="preparing"))
    newest = (await webhook.wait_for_stream("pay_1", 9))[-1]
    assert (get_event_names([newest]), newest["version"]) == (["preparing"], 2)
