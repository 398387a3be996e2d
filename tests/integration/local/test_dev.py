import json
import signal
import socket
import sys
from contextlib import ExitStack, suppress

import aiohttp
import pytest
from standardwebhooks import Webhook

from tests.support.http import ApiClient
from tests.support.local_environment import LocalEnvironment, find_processes_in, serve_http_handler
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
async def environment(tmp_path_factory):
    """A LocalEnvironment with `tidings dev` running, started while its default port is in use."""
    with LocalEnvironment(tmp_path_factory.mktemp("environment")) as environment, ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", 8080)))
        await environment.start_dev()
        yield environment


@pytest.fixture
async def create_api(environment):
    async with aiohttp.ClientSession() as session:
        yield lambda: ApiClient(session, environment.base_url, environment.api_key)


def build_message(record_id, data="{}"):
    return f'{{"id": "{record_id}", "projectId": "demo", "type": "invoice.paid", "data": {data}}}\n'


async def test_dev_listen_and_publish_deliver_to_a_plain_http_handler(environment):
    data = '{"total": 10.10, "note": "[red]\u009b2J"}'
    async with serve_http_handler(500) as (url, requests):
        listener = await environment.listen("--forward", url)
        published = await environment.run(
            "publish", "messages", "-", "--wait", stdin=build_message("first", data)
        )
        await listener.wait_for_output(r"(?s)verified  500.*verified  204")

    assert published.returncode == 0 and "500" in published.stdout
    assert len(requests) == 2
    for headers, body in requests:
        assert Webhook(listener.secret).verify(body, headers)["type"] == "invoice.paid"
        assert data.encode() in body and headers["User-Agent"].startswith("Tidings")
    assert r'"total":10.10,"note":"[red]\x9b2J"' in listener.output

    await environment.run("publish", "messages", "-", stdin=build_message("handler-is-down"))
    await listener.wait_for_output(r"502 .*Is your server running\?")
    assert await listener.stop() == 0


async def test_listeners_run_concurrently_and_leave_no_endpoint_even_if_killed(environment, create_api):
    async def list_endpoints():
        return (await create_api().get("/v1/endpoints"))["endpoints"]

    killed = await environment.listen()
    survivor = await environment.listen("--kind", "messages", "--status", "202")
    await create_api().post("/v1/publish/messages", build_message("to-both").encode())
    await killed.wait_for_output("verified  200")
    await survivor.wait_for_output("verified  202")

    async def has_one_endpoint():
        return len(await list_endpoints()) == 1

    await killed.stop(signal.SIGKILL)
    await wait_until(has_one_endpoint)
    assert (await create_api().get("/v1/webhooks"))["endpoints"] == []
    assert await survivor.stop(signal.SIGTERM) == 0
    assert await list_endpoints() == []


async def test_a_listener_in_another_project_gets_only_its_events_and_leaves_no_endpoint(
    environment, create_api
):
    operator = create_api()
    saved_settings = json.loads((environment.state_directory / "settings.json").read_text())
    operator.token = saved_settings["TIDINGS_OPERATOR_TOKEN"]
    unknown = await environment.run("listen", "--project", "shop")
    assert unknown.returncode == 1 and "no project `shop`" in unknown.stderr

    await operator.put("/admin/v1/organizations/acme", {"name": "Acme", "plan": "business"})
    await operator.put("/admin/v1/projects/shop", {"organizationId": "acme"})
    listener = await environment.listen("--project", "shop")
    messages = [
        {"projectId": project, "type": f"{project}.opened", "data": {}} for project in ("demo", "shop")
    ]
    await operator.post("/v1/publish/messages", messages)
    await operator.post("/v1/publish/audit", {"organizationId": "acme", "operation": "release.create"})
    await listener.wait_for_output("shop.opened")
    await listener.wait_for_output("release.create")
    assert "demo.opened" not in listener.output

    async def has_no_endpoint():
        return not (await operator.get("/v1/endpoints", projectId="shop"))["endpoints"]

    assert not await has_no_endpoint()
    await listener.stop(signal.SIGKILL)
    await wait_until(has_no_endpoint)


async def test_saved_settings_are_private_and_never_mixed_with_the_environments(environment):
    for file in "settings.json", "data/identity.json":
        assert (environment.state_directory / file).stat().st_mode & 0o777 == 0o600
    brokers = json.loads((environment.state_directory / "settings.json").read_text())["TIDINGS_KAFKA_BROKERS"]

    mixed = await environment.run("migrate", TIDINGS_KAFKA_BROKERS=brokers)

    assert mixed.returncode == 1 and "TIDINGS_DATABASE_URL is not set" in mixed.stderr
    assert "unset TIDINGS_KAFKA_BROKERS" in mixed.stderr


async def test_a_second_dev_deletes_nothing_and_can_print_a_new_link(environment):
    second = await environment.run("dev", "--reset")
    link = await environment.run("dev", "--link")

    assert second.returncode == 1 and "already running" in second.stderr
    assert f"{environment.base_url}/dashboard/sign-in?token=" in link.stdout
    assert (environment.state_directory / "data/identity.json").exists()


async def test_data_and_secrets_persist_across_a_restart(environment, create_api):
    key, before = environment.api_key, await environment.listen()
    await create_api().post("/v1/publish/messages", build_message("kept").encode())
    await before.wait_for_output("verified")

    assert await environment.dev.stop() == 0
    assert await before.wait_for_exit_code() == 1 and "run `tidings dev`" in before.output
    assert not find_processes_in(environment.directory)
    assert (environment.state_directory / "data/kafka/node-1/data/.kafka_cleanshutdown").exists()
    assert (
        "database system is shut down"
        in (environment.state_directory / "data/postgres/server.log").read_text()
    )

    after = environment.spawn("listen")
    assert await after.wait_for_exit_code() == 1 and "run `tidings dev`" in after.output
    await environment.start_dev()
    after = await environment.listen()
    republished = await environment.run("publish", "messages", "-", "--wait", stdin=build_message("kept"))

    assert "duplicate" in republished.stdout
    assert (environment.api_key, after.secret) == (key, before.secret)
    assert len((await create_api().get("/v1/endpoints"))["endpoints"]) == 1
    await after.stop()


async def test_killing_dev_stops_its_servers_and_reset_discards_the_data(environment):
    identity = environment.state_directory / "data/identity.json"
    old_identity = identity.read_text()
    await environment.dev.stop(signal.SIGKILL if sys.platform == "linux" else signal.SIGTERM)
    await wait_until(lambda: not find_processes_in(environment.directory))

    stale = await environment.run("publish", "messages", "-", stdin=build_message("late"))
    assert stale.returncode == 1 and "run `tidings dev`" in stale.stderr

    starting = environment.spawn("dev", "--reset")
    await wait_until(lambda: find_processes_in(environment.state_directory))
    assert await starting.stop() == 0 and "Traceback" not in starting.output
    assert not find_processes_in(environment.directory)
    assert identity.read_text() != old_identity
