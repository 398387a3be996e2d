"""Each role runs with the command and environment that the chart gives its pod, and nothing else."""

import asyncio
import json
import os
from contextlib import suppress

import aiohttp
from standardwebhooks import Webhook

from tests.deploy.chart import build_pod_environ, get_pod_templates, render_chart
from tests.deploy.tools import run_command
from tests.support.engine import COMMAND, EngineProcess
from tests.support.waiting import wait_until
from tidings.local.ports import LOOPBACK, find_free_port
from tidings.supervisor import ROLES


async def test_the_charts_pods_deliver_an_event_and_stop_cleanly(new_engine, receiver, tmp_path):
    engine = await new_engine()
    config = engine.settings
    secrets = {
        "tidings": {
            "database-url": config.database_url,
            "master-key": config.master_key[0],
            "operator-token": config.operator_token,
        },
        "receivers": {"ca.crt": receiver.ca.ca_file.read_text()},
    }

    def render_container(role):
        """Renders the chart once per role, because the roles share one IP address here and need distinct
        ports.
        """
        pod = get_pod_templates(
            render_chart(
                kafka={"brokers": config.kafka_brokers},
                listen={
                    "host": LOOPBACK,
                    "port": config.address[1] if role == "api" else find_free_port(),
                    "publicPort": find_free_port(),
                },
                settings={"topicPrefix": engine.prefix, "egressExempt": receiver.hosts},
                receivers={"caSecret": {"name": "receivers"}},
                networkPolicy={"enabled": False},
            )
        )[role]
        [spec] = pod["spec"]["containers"]
        assert spec["command"] == ["tidings"]
        image_environ = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        return spec, image_environ | build_pod_environ(pod, secrets, tmp_path / role)

    async def is_probe_passing(spec, probe):
        [port] = [port for port in spec["ports"] if port["name"] == spec[probe]["httpGet"]["port"]]
        url = f"http://{LOOPBACK}:{port['containerPort']}{spec[probe]['httpGet']['path']}"
        with suppress(aiohttp.ClientError):
            async with engine.session.get(url) as response:
                return response.status == 200

    job, environ = render_container("migrate")
    await asyncio.to_thread(run_command, *COMMAND, *job["args"], env=environ)
    containers = [render_container(role) for role in ROLES]
    for spec, environ in containers:
        assert spec["args"][0] == "run"
        engine.runs.append(EngineProcess(engine, spec["args"][1:], environ))
    for spec, _ in containers:
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            await wait_until(
                lambda spec=spec, probe=probe: is_probe_passing(spec, probe), timeout=120, interval=0.2
            )

    tenant, mock_endpoint = await engine.create_tenant(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(mock_endpoint)
    await engine.publish("messages", tenant.build_message(data={"total": 7}))
    [request] = await mock_endpoint.wait_for_requests()
    assert Webhook(endpoint["secret"]).verify(request.body, dict(request.headers))["data"] == {"total": 7}
    await tenant.wait_for_deliveries(endpoint, "delivered", count=1)

    assert await asyncio.gather(*(role_run.stop() for role_run in engine.runs)) == [0] * len(ROLES)
    assert {json.loads(line)["role"] for line in engine.read_log().splitlines()} >= {"supervisor", "sender"}
