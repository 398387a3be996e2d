"""The curl commands of docs/tutorial/first-message.md, run as they are printed."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

from tests.support.outcomes import has_valid_signature

PAGE = (Path(__file__).parents[4] / "docs/tutorial/first-message.md").read_text(encoding="utf-8")


async def test_the_curl_commands_lead_to_the_message_that_the_page_shows(engine, receiver):
    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    variables = {"API": tenant.key.base_url, "KEY": tenant.key.token, "RECEIVER": mock_endpoint.url}
    environ = variables | {"PATH": os.environ["PATH"]}  # no proxy variables

    async def run_command(command):
        return json.loads(await asyncio.to_thread(subprocess.check_output, command, shell=True, env=environ))

    create, publish, history = re.findall(r"```sh\n(curl .*?)```", PAGE, re.DOTALL)
    endpoint = await run_command(create)
    await run_command(publish)
    [request] = await mock_endpoint.wait_for_requests()
    documented_body = re.search(r"```json\n(.*)\n```", PAGE)[1]
    assert request.body.decode() == documented_body.replace("<id>", request.id).replace(
        "<time>", request.json["timestamp"]
    )
    assert has_valid_signature(endpoint["secret"], request)
    await tenant.wait_for_deliveries(endpoint, "delivered", 1)
    assert [delivery["state"] for delivery in (await run_command(history))["items"]] == ["delivered"]
