"""The image that deploy/Dockerfile builds runs as its own user on a read-only root."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tomllib

import psutil
import pytest

from tests.deploy.buildah import Buildah, install_tools
from tests.deploy.tools import ROOT, run_command
from tests.support import engine as engine_module
from tests.support.smoke_test import run_smoke_test
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(
        sys.platform != "linux" or os.geteuid() != 0, reason="debootstrap needs root on Linux"
    ),
]

DOCKERFILE = ROOT / "deploy/Dockerfile"
IMAGE = "tidings:test"
LIST_DISTRIBUTIONS = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"


@pytest.fixture
def buildah(tmp_path):
    install_tools()
    builder, dockerfile = Buildah(tmp_path / "buildah"), DOCKERFILE.read_text()
    [python_version] = re.findall(r"^ARG PYTHON_VERSION=(\S+)", dockerfile, re.MULTILINE)
    [suite] = re.findall(r"^FROM python:\S+-slim-(\w+)", dockerfile, re.MULTILINE)
    builder.create_python_image(python_version, suite)
    builder.build_image(DOCKERFILE, ROOT, IMAGE)
    yield builder
    shutil.rmtree(tmp_path / "buildah")


def list_production_requirements():
    """Returns the package names of every extra except `local`."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    del extras["local"]
    return {re.match(r"[\w.-]+", line)[0] for requirements in extras.values() for line in requirements}


async def test_the_image_migrates_and_delivers_as_its_user_on_a_read_only_root(
    buildah, new_engine, receiver, tmp_path, monkeypatch
):
    config = buildah.get_image_config(IMAGE)
    assert (config["User"], config["Cmd"]) == ("10001:10001", ["run"])
    engine = await new_engine()
    await engine.db.execute("drop schema public cascade; create schema public")
    ca_file = tmp_path / "certificates/ca.pem"
    ca_file.parent.mkdir(mode=0o755)
    ca_file.write_bytes(receiver.ca.ca_file.read_bytes())
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp").chmod(0o1777)
    options = [
        f"--volume={tmp_path}/tmp:/tmp",
        f"--volume={ca_file.parent}:/mnt:ro",
        *(f"--env={name}={value}" for name, value in engine.environ.items() if name.startswith("TIDINGS_")),
        "--env=TIDINGS_CA_FILE=/mnt/ca.pem",
    ]

    with buildah.open_read_only_container(IMAGE, *options) as prefix:
        assert run_command(*prefix, "id", "--user").strip() == "10001"
        write = await asyncio.to_thread(
            subprocess.run, [*prefix, "touch", "/var/tmp/file"], capture_output=True, text=True
        )
        assert "Read-only file system" in write.stderr
        installed = run_command(*prefix, "python", "-c", LIST_DISTRIBUTIONS).lower().replace("_", "-").split()
        assert list_production_requirements() <= set(installed)

        monkeypatch.setattr(engine_module, "COMMAND", [*prefix, *config["Entrypoint"]])
        assert (await engine.run_cli_json("migrate"))["migrations"]
        run = engine.spawn()
        try:
            await run.wait_until_ready()
            await run_smoke_test(engine)
        finally:
            # Buildah starts the container in a new session, which `engine.kill` does not reach.
            processes = psutil.Process(run.process.pid).children(recursive=True)
            worker = next(
                process for process in processes if engine_module.get_worker_role(process) == "housekeeper"
            )
            assert worker.uids().real == 10001
            worker.parent().terminate()
            await wait_until(lambda: run.process.poll() is not None)
        assert run.process.returncode == 0
