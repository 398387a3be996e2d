"""The commands of docs/how-to/who-did-that.md, run as they are printed, on the default retry schedule."""

import re

from tests.support.engine import DEFAULTS
from tests.support.manual import read_code_blocks, run_shell
from tests.support.operations_log import create_operator_key, wait_for_log_entries
from tests.support.outcomes import has_valid_signature
from tests.support.replays import wait_for_scheduled_retries
from tests.support.waiting import wait_until


async def test_the_runbook_finds_the_actor_and_the_receiver_gets_every_message(new_engine, receiver):
    engine = await new_engine(**dict.fromkeys(DEFAULTS) | {"partitions": 1})
    await engine.start()
    tenant, bot = await engine.create_tenant(), await create_operator_key(engine, "support-bot")
    right_receiver, wrong_receiver = (
        receiver.create_endpoint(),
        receiver.create_endpoint(default_response=404),
    )
    endpoint = await tenant.create_message_endpoint(right_receiver)
    await bot.patch(f"/v1/endpoints/{endpoint['id']}", {"url": wrong_receiver.url}, projectId=tenant.project)
    await engine.publish("messages", *[tenant.build_message(data=index) for index in range(2)])
    await wait_for_scheduled_retries(engine, endpoint, 2, attempts=2)  # the third is a minute away
    await bot.post("/admin/v1/pauses", {"project": tenant.project})
    await engine.publish("messages", tenant.build_message(data=2))

    page, environ = (
        "how-to/who-did-that.md",
        engine.environ | {"API": bot.base_url, "PROJECT": tenant.project},
    )
    inspect, find_actor, follow_actor, revoke_key, undo = read_code_blocks(page, "sh")
    expected_metrics = read_code_blocks(page, "text")[1].splitlines()

    async def has_expected_metrics():
        async with engine.session.get(f"{bot.base_url}/metrics") as response:
            return set(expected_metrics) <= set((await response.text()).splitlines())

    await wait_until(has_expected_metrics, interval=0.3)
    output = await run_shell(inspect, environ)
    assert set(expected_metrics) <= set(output.splitlines())
    assert re.search(rf"Paused since \S+: project:{tenant.project}", output)
    assert re.search(rf"{endpoint['id']}.*failing.*404", output)

    await wait_for_log_entries(engine, 2, actor="support-bot")
    output = await run_shell(find_actor, environ)
    assert re.search(rf"support-bot +operator.pause +project {tenant.project}", output)
    assert re.search(rf'support-bot +webhook_endpoint.update .*{endpoint["id"]}.*changed=\["url"\]', output)
    output = await run_shell(follow_actor, environ)
    key_id = re.search(r"operator token +operator.key_create +key (\S+) \(support-bot\)", output)[1]

    await run_shell(revoke_key, environ | {"KEY_ID": key_id})
    assert (await bot.call("GET", "/admin/v1/status")).status == 401
    await run_shell(undo, environ | {"ENDPOINT": endpoint["id"], "URL": right_receiver.url})
    await tenant.wait_for_deliveries(endpoint, "delivered", 3)
    assert {request.json["data"] for request in right_receiver.requests} == {0, 1, 2}
    assert all(has_valid_signature(endpoint["secret"], request) for request in right_receiver.requests)
