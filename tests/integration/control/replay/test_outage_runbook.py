"""The commands of docs/how-to/receiver-outage.md, run as they are printed, on the default retry schedule."""

import asyncio
import os
import re
import subprocess
from pathlib import Path

from tests.support.engine import DEFAULTS
from tests.support.outcomes import has_valid_signature
from tests.support.replays import wait_for_scheduled_retries
from tests.support.waiting import wait_until
from tidings.core import clock

PAGE = (Path(__file__).parents[4] / "docs/how-to/receiver-outage.md").read_text(encoding="utf-8")


async def test_the_runbook_delivers_each_missed_message_now_and_once(new_engine, receiver):
    engine = await new_engine(**dict.fromkeys(DEFAULTS) | {"partitions": 1})
    await engine.start()
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint(200, default_response=503)
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message(data={"n": "before the outage"}))
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    await engine.publish("messages", *[tenant.build_message(data={"n": index}) for index in range(10)])
    await wait_for_scheduled_retries(engine, endpoint, 10, attempts=2)  # the third is a minute away

    environ = {
        "API": tenant.key.base_url,
        "KEY": tenant.key.token,
        "ENDPOINT": endpoint["id"],
        "SINCE": clock.format_rfc3339(clock.get_time_ms() - 2 * clock.HOUR_MS),
        "PATH": os.environ["PATH"],
    }

    async def run_script(script):
        return await asyncio.to_thread(subprocess.check_output, script, shell=True, env=environ, text=True)

    list_failing, check_endpoint, preview, start, follow = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    outputs = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    assert await run_script(list_failing) == outputs[0]
    mock_endpoint.default_response = 200
    mock_endpoint.requests.clear()
    assert await run_script(check_endpoint) == outputs[1]
    preview_output, job_id = (await run_script(preview + start + "echo $JOB")).splitlines(keepends=True)
    assert preview_output == outputs[2]
    environ["JOB"] = job_id.strip()

    async def is_finished():
        return await run_script(follow) == outputs[3]

    await wait_until(is_finished, interval=0.2)
    await wait_until(lambda: engine.db.fetchval("select not exists (select from backlog)"))
    assert sorted(request.json["data"]["n"] for request in mock_endpoint.requests) == list(range(10))
    assert all(has_valid_signature(endpoint["secret"], request) for request in mock_endpoint.requests)
    latest_delivery = (await tenant.wait_for_deliveries(endpoint, "delivered", 11))[0]
    attempts = (await tenant.key.get(f"/v1/deliveries/{latest_delivery['id']}"))["attempts"]
    assert [attempt["trigger"] for attempt in attempts] == ["event", "retry", "replay"]
