"""The period of a cancellation, withdrawing one that has not ended, and pausing."""

import pytest

from tests.support.outcomes import get_outcomes
from tests.support.waiting import wait_until
from tidings.control.cancellation import current_config
from tidings.control.cancellation.cancel import cancel_deliveries
from tidings.control.cancellation.pause import pause_deliveries
from tidings.control.erasure.recovery import recover_markers
from tidings.control.history.selection import Selectors
from tidings.core import clock
from tidings.core.errors import NotFoundError
from tidings.runtime import Runtime
from tidings.storage import config_cache, markers

PATH = "/admin/v1/cancellations"


async def test_cancel_and_replay_print_the_period_that_they_apply(engine):
    tenant = await engine.create_tenant()
    since, until = (clock.format_rfc3339(clock.get_time_ms() - hours * clock.HOUR_MS) for hours in (2, 1))
    for command in "cancel", "replay":
        result = await engine.run_cli(
            command, "--project", tenant.project, "--since", since, "--until", until, "--yes"
        )
        assert f"published from {since} to {until}." in result.stdout, result.stderr


async def test_a_future_cancellation_is_listed_and_its_withdrawal_survives_a_restore(engine, receiver):
    tenant, runtime = await engine.create_tenant(), Runtime(engine.settings, engine.db, 4)
    endpoint, until = (
        await tenant.create_message_endpoint(receiver.create_endpoint()),
        clock.get_time_ms() + clock.DAY_MS,
    )
    selectors = Selectors(project=tenant.project, type="bad*", until=clock.to_datetime(until))
    first_id, second_id = [(await cancel_deliveries(runtime, selectors, apply=True)).id for _ in range(2)]
    original = await engine.db.fetchval("select marker from markers where id = $1", first_id)
    await engine.publish("messages", tenant.build_message("bad.before"))

    listed = {item["id"]: item for item in (await engine.operator.get(PATH))["items"]}
    assert listed[first_id] | {"createdAt": None} == {
        "id": first_id,
        "createdAt": None,
        "since": None,
        "until": clock.format_rfc3339(until),
        "owners": [f"project:{tenant.project}"],
        "endpoint": None,
        "event": None,
        "type": "bad*",
    }
    assert second_id in (await engine.run_cli("cancel", "list")).stdout
    assert (await engine.operator.call("DELETE", f"{PATH}/{first_id}")).status == 204
    withdrawn = await engine.run_cli_json("cancel", "withdraw", second_id)
    await engine.publish("messages", tenant.build_message("bad.after"))

    expected = [("bad.after", "delivered"), ("bad.before", "cancelled_by_operator")]
    assert await get_outcomes(engine, endpoint, 2) == expected
    assert withdrawn["until"] < clock.format_rfc3339(until)
    assert {first_id, second_id}.isdisjoint(item["id"] for item in (await engine.operator.get(PATH))["items"])
    assert (await engine.operator.call("DELETE", f"{PATH}/{first_id}")).status_and_code == (
        409,
        "CANCELLATION_ENDED",
    )
    assert (await engine.operator.call("DELETE", f"{PATH}/unknown")).status_and_code == (404, "NOT_FOUND")

    async def has_both_audit_entries():
        log = await tenant.user.get(f"/v1/organizations/{tenant.organization}/audit-log")
        return [item["api"]["operation"] for item in log["items"]].count("operator.cancel_withdraw") == 2

    await wait_until(has_both_audit_entries)  # the outbox relayed the withdrawals before these
    expected = [
        await markers.get_marker(engine.db, cancellation_id) for cancellation_id in (first_id, second_id)
    ]
    # The rows of a backup taken before the withdrawal, and of one taken before the cancellation.
    await engine.db.execute("update markers set marker = $2 where id = $1", first_id, original)
    await markers.delete_markers(engine.db, [second_id])
    await recover_markers(runtime)
    assert [
        await markers.get_marker(engine.db, cancellation_id) for cancellation_id in (first_id, second_id)
    ] == expected


async def test_an_endpoint_that_is_deleted_during_pause_gets_no_pause(engine, receiver, monkeypatch):
    tenant, load_config = await engine.create_tenant(), config_cache.load_config
    endpoint = await tenant.create_message_endpoint(receiver.create_endpoint())

    async def load_then_delete(*arguments):
        config = await load_config(*arguments)
        assert (await tenant.key.call("DELETE", f"/v1/endpoints/{endpoint['id']}")).status == 204
        return config

    monkeypatch.setattr(current_config, "load_config", load_then_delete)
    with pytest.raises(NotFoundError):
        await pause_deliveries(Runtime(engine.settings, engine.db, 4), endpoint=endpoint["id"])
