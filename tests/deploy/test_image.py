"""Checks of the Dockerfile and the Compose file that need no Docker engine."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from tests.deploy.tools import ROOT, get_tool_path, run_command
from tidings import settings

pytestmark = pytest.mark.slow


@pytest.mark.timeout(600)
async def test_the_build_stage_installs_a_working_engine_with_only_locked_dependencies(new_engine, tmp_path):
    source, target = tmp_path / "source", tmp_path / "tidings"
    source.mkdir()
    build_stage = (ROOT / "deploy/Dockerfile").read_text().split("\nFROM ")[1]
    allowed = (ROOT / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    clean_environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for instruction, line in re.findall(r"^(COPY|RUN) (.*)", build_stage, re.MULTILINE):
        arguments = shlex.split(line.replace("/opt/tidings", str(target)))
        if instruction == "RUN":
            assert arguments[0] == "python"
            run_command(sys._base_executable, *arguments[1:], cwd=source, env=clean_environ)
            continue
        for name in arguments[:-1]:
            assert f"!{name}" in allowed
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, source / arguments[-1], symlinks=True)
            else:
                shutil.copy(ROOT / name, source / arguments[-1])
    shutil.rmtree(source)

    def parse_pins(text):
        return set(re.findall(r"^[\w.-]+==\S+", text.lower().replace("_", "-"), re.MULTILINE))

    installed = parse_pins(
        run_command(
            sys._base_executable, "-m", "pip", "--python", target / "bin/python", "freeze", env=clean_environ
        )
    )
    assert installed <= parse_pins((ROOT / "requirements.lock").read_text())
    assert not {pin.split("==")[0] for pin in installed} & {"pytest", "ruff", "jgo", "py-rattler"}

    engine = await new_engine()
    environ = engine.build_environ() | {"PYTHONPATH": ""}
    assert "up to date" in run_command(target / "bin/tidings", "migrate", env=environ)
    import_script = (
        "from tidings.supervisor import ROLE_MODULES; list(map(__import__, ROLE_MODULES.values()))"
    )
    run_command(target / "bin/python", "-P", "-c", import_script, env=environ)


def test_compose_accepts_its_file_and_gives_the_engine_valid_settings():
    secrets = {"POSTGRES_PASSWORD": "a", "TIDINGS_MASTER_KEY": "A" * 43 + "=", "TIDINGS_OPERATOR_TOKEN": "b"}
    command = [
        get_tool_path("docker-compose"),
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format",
        "json",
    ]
    services = json.loads(run_command(*command, env=secrets))["services"]
    for name in "tidings", "migrate":
        config = settings.read_settings(services[name]["environment"])
        assert (
            f"PLAINTEXT://{config.kafka_brokers[0]}"
            == services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
        )
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == [
        "127.0.0.1"
    ]
