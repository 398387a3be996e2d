"""The commands that need no server, and the reference page."""

import json
import os
import subprocess
import sys

import click
import yaml

from docs import generate_reference
from tidings.cli import main


def run_tidings(*arguments, python=(), **settings):
    environ = {name: value for name, value in os.environ.items() if not name.startswith("TIDINGS_")}
    environ |= {f"TIDINGS_{name.upper()}": value for name, value in settings.items()}
    command = [sys.executable, *python, "-m", "tidings", *arguments]
    return subprocess.run(command, env=environ, capture_output=True, text=True, check=True)


def test_help_loads_no_kafka_client_and_no_faust():
    lines = run_tidings("--help", python=["-X", "importtime"]).stderr.splitlines()
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "click" in packages
    assert not packages & {"aiokafka", "faust", "asyncpg", "aiohttp"}


def test_every_command_shows_an_example():
    for context in generate_reference.walk_commands(click.Context(main, info_name="tidings")):
        assert "Example" in context.command.help, context.command_path
        assert context.command_path in context.command.help


def test_strimzi_resources_follow_the_settings_and_have_valid_kubernetes_names():
    arguments, settings = ("topics", "--format", "strimzi"), {"topic_prefix": "My_Hooks", "partitions": "3"}
    resources = list(yaml.safe_load_all(run_tidings(*arguments, **settings).stdout))
    assert resources == json.loads(run_tidings(*arguments, "--json", **settings).stdout)["items"]
    payments, *_, markers, _, user = resources
    assert payments["metadata"]["name"] == "my-hooks.payments"
    assert (payments["spec"]["topicName"], payments["spec"]["partitions"]) == ("My_Hooks.payments", 3)
    assert (payments["spec"]["replicas"], payments["spec"]["config"]["min.insync.replicas"]) == (3, "2")
    assert (markers["spec"]["partitions"], markers["spec"]["config"]["cleanup.policy"]) == (1, "compact")
    assert (user["kind"], len(user["spec"]["authorization"]["acls"])) == ("KafkaUser", 13)


def test_a_role_is_granted_only_its_own_acls():
    acls = json.loads(run_tidings("topics", "--format", "acl", "--role", "sender", "--json").stdout)["acls"]
    granted = {
        (acl["resource"], acl["name"], operation)
        for acl in acls
        for operation in acl["operations"]
        if operation != "Describe"
    }
    assert granted == {
        ("topic", "tidings.deliveries", "Read"),
        ("topic", "tidings.attempts", "Read"),
        ("topic", "tidings.attempts", "Write"),
        ("topic", "tidings.markers", "Read"),
        ("topic", "tidings.configuration", "Read"),
        ("group", "tidings.sender", "Read"),
    }


def test_the_user_name_is_shell_quoted_in_the_acl_script(tmp_path):
    (tmp_path / "kafka-acls.sh").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "kafka-acls.sh").chmod(0o755)
    (tmp_path / "acls.sh").write_text(
        run_tidings("topics", "--format", "acl", "--user", "CN=Kim's $HOME").stdout
    )
    arguments = subprocess.check_output(
        ["/bin/sh", tmp_path / "acls.sh", "--bootstrap-server", "here"],
        env={"PATH": str(tmp_path)},
        text=True,
    ).splitlines()
    assert arguments[:5] == [
        "--bootstrap-server",
        "here",
        "--add",
        "--allow-principal",
        "User:CN=Kim's $HOME",
    ]


def test_the_reference_is_current():
    # Use a new process, since click caches the help option from a command's first context.
    script = "from docs.generate_reference import render_page; print(render_page(), end='')"
    command = [sys.executable, "-c", script]
    page = subprocess.check_output(command, cwd=generate_reference.ROOT, text=True)
    assert generate_reference.PAGE.read_text() == page, "Run `make reference`."
