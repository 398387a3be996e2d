"""An erasure or cancellation ends at the broker's time, regardless of the clock of the command's host."""

import pytest

from tests.support.outcomes import get_outcomes
from tests.support.waiting import wait_until
from tidings.control.cancellation.cancel import cancel_deliveries
from tidings.control.erasure.plan import Target
from tidings.control.erasure.service import erase_target
from tidings.control.history.selection import Selectors
from tidings.core import clock
from tidings.kafka.broker_clock import MAX_CLOCK_SKEW_MS, ClockOffsets
from tidings.runtime import Runtime


@pytest.fixture(params=[-3_000, 3_000], ids=["broker_ahead", "broker_behind"])
def skewed_runtime(request, engine, monkeypatch):
    """A runtime in this process, whose clock differs from that of the broker and of the roles."""
    get_real_time = clock.get_time_ms
    monkeypatch.setattr(clock, "get_time_ms", lambda: get_real_time() + request.param)
    return Runtime(engine.settings, engine.db, 4)


async def test_an_erasure_covers_earlier_events_and_no_later_ones(engine, skewed_runtime):
    tenant = await engine.create_tenant()

    async def get_types():
        rows = await engine.db.fetch("select type from events where owner = $1", f"project:{tenant.project}")
        return [row["type"] for row in rows]

    await engine.publish("messages", tenant.build_message("before", key="k"))
    await wait_until(get_types)
    assert (
        await erase_target(skewed_runtime, Target(project=tenant.project, key="k"), apply=True)
    ).events == 1
    await engine.publish("messages", tenant.build_message("after", key="k"))
    assert await wait_until(get_types, timeout=20) == ["after"]


async def test_a_cancellation_covers_earlier_events_and_no_later_ones(engine, skewed_runtime, receiver):
    tenant = await engine.create_tenant()
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/pause")
    await engine.publish("messages", tenant.build_message("before"))
    await cancel_deliveries(skewed_runtime, Selectors(project=tenant.project), apply=True)
    await engine.publish("messages", tenant.build_message("after"))
    await tenant.key.post(f"/v1/endpoints/{endpoint['id']}/resume")
    assert await get_outcomes(engine, endpoint, 2) == [
        ("after", "delivered"),
        ("before", "cancelled_by_operator"),
    ]


@pytest.mark.parametrize(
    ("broker_clock_offsets_ms", "expected"),
    [
        ([-3000, 2000], (-3000, 2000)),
        ([4000], (0, 4000)),
        ([-4000], (-4000, 0)),
        ([clock.HOUR_MS], (clock.HOUR_MS - MAX_CLOCK_SKEW_MS, clock.HOUR_MS)),
        ([-clock.HOUR_MS], (-clock.HOUR_MS, MAX_CLOCK_SKEW_MS - clock.HOUR_MS)),
    ],
)
def test_the_offsets_span_every_clock_up_to_a_limit(broker_clock_offsets_ms, expected):
    assert ClockOffsets.from_broker_offsets(broker_clock_offsets_ms) == expected
