"""Times every command that terminates. Commands that modify data use a spare tenant."""

import json

import click

from docs.generate_reference import walk_commands
from tests.support.tenants import make_unique_id
from tidings.cli import main
from tidings.core import clock
from tidings.core.signing import generate_secret

ROUNDS = 3
UNTIMED_COMMANDS = {"run", "dev", "demo", "listen"}  # these run until stopped, or need a local stack


def _list_command_paths():
    for context in walk_commands(click.Context(main, info_name="tidings")):
        is_group = isinstance(context.command, click.Group) and not context.command.invoke_without_command
        if not is_group and context.info_name not in UNTIMED_COMMANDS:
            yield context.command_path


async def time_commands(stopwatch, tenant, spare, url, source_definition):
    async def run_command(command_line, stdin=None, **values):
        arguments = command_line.format(tenant=tenant.project, spare=spare.project, **values).split()
        data = json.dumps(stdin).encode() if stdin else b""
        result = await stopwatch.time_call(
            f"tidings {command_line}", tenant.engine.run_cli(*arguments, stdin=data)
        )
        assert result.returncode == 0, result.stderr + result.stdout
        return result.stdout

    for _ in range(ROUNDS):
        for command_line in (
            "--help",
            "status",
            "trace pay_100",
            "rejects",
            "replay status",
            "migrate",
            "topics",
            "log",
            "endpoints list",
        ):
            await run_command(command_line)
    # The rest run once, to keep a pass short.
    for command_line in (
        "dashboard",
        "doctor",
        "rekey",
        "position reset sender",
        "pause --project {spare}",
        "resume --project {spare}",
        "cancel --project {spare} --since 1m --yes",
        "replay --project {tenant} --since 1h",
        # Dry runs only: these two would remove the seeded history, which is not in Kafka.
        "erase --project {tenant} --payment pay_100",
        "rebuild --since 1m",
    ):
        await run_command(command_line)
    job = json.loads(await run_command("replay --project {spare} --since 1m --yes --json"))
    await run_command("replay cancel {job}", job=job["jobId"])
    until = clock.format_rfc3339(clock.get_time_ms() + clock.HOUR_MS)
    output = await run_command("cancel --project {spare} --until {until} --yes --json", until=until)
    await run_command("cancel list")
    await run_command("cancel withdraw {id}", id=json.loads(output)["id"])
    await run_command("publish messages -", spare.build_message())
    endpoint = {
        "kind": "messages",
        "id": make_unique_id("ep"),
        "url": url,
        "secret": generate_secret(),
        "enabled": False,
    }
    await run_command("endpoints import - --yes", endpoint | {"projectId": spare.project})
    for action in "preview", "put":
        await run_command(f"sources {action} {{spare}} -", source_definition)
    for command_line in "sources list", "sources get {spare}", "sources delete {spare} --yes":
        await run_command(command_line)
    stopwatch.assert_timed(_list_command_paths())
