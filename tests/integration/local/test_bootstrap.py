"""`make` builds `.venv` on the Python in `.python-version`, whatever `python3` is."""

import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tidings.local.servers.cache import Program
from tidings.local.servers.steps import run_steps

ROOT = Path(__file__).parents[3]
REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()


@pytest.fixture
def checkout(tmp_path):
    """The files that creating `.venv` needs."""
    directory = tmp_path / "checkout"
    shutil.copytree(ROOT / "scripts", directory / "scripts")
    for name in "Makefile", ".python-version", "requirements.lock", "src":
        (directory / name).symlink_to(ROOT / name)
    return directory


@pytest.fixture
def bootstrap(checkout, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    spec = importlib.util.spec_from_file_location("bootstrap", checkout / "scripts/bootstrap.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


PARENT_MAKE_VARIABLES = "MAKEFLAGS", "MAKELEVEL", "PYTHON"


def run_make(checkout, *arguments, **environ):
    inherited = {name: value for name, value in os.environ.items() if name not in PARENT_MAKE_VARIABLES}
    command = [shutil.which("make"), ".venv/pyvenv.cfg", *arguments]
    return subprocess.run(command, cwd=checkout, env=inherited | environ, capture_output=True, text=True)


def get_version(python):
    return subprocess.check_output([python, "--version"], text=True).split()[1].rpartition(".")[0]


def test_the_search_skips_failing_shims_and_other_versions(bootstrap, tmp_path, monkeypatch):
    write_script(tmp_path / f"shims/python{REQUIRED_VERSION}", "exit 127")
    write_script(tmp_path / "shims/python3", "echo 3.11")
    write_script(tmp_path / "free-threaded/python3", f"echo {REQUIRED_VERSION}t")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "shims/python3"))
    monkeypatch.setenv(
        "PATH", os.pathsep.join(str(tmp_path / name) for name in ("shims", "free-threaded", "bin"))
    )
    assert bootstrap.find_python() is None

    write_script(tmp_path / "bin/python3", f"echo {REQUIRED_VERSION}")
    assert bootstrap.find_python() == str(tmp_path / "bin/python3")


def test_a_matching_venv_is_kept_even_if_python3_fails_inside_the_checkout(checkout, tmp_path):
    write_script(tmp_path / "shims/python3", f'[ ! -e .python-version ] && exec "{sys.executable}" "$@"')
    write_script(checkout / ".venv/bin/python", f"echo {REQUIRED_VERSION}")
    (checkout / ".venv/bin/uv").touch()

    result = run_make(checkout, PATH=str(tmp_path / "shims"))

    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert (checkout / ".venv/bin/uv").exists()


def test_make_reports_a_missing_python3(checkout, tmp_path):
    result = run_make(checkout, PATH=str(tmp_path))

    assert result.returncode != 0
    assert "No python3 on PATH" in result.stderr


def test_a_selected_python_that_is_too_old_is_refused_and_the_venv_is_kept(checkout):
    (checkout / ".python-version").unlink()
    (checkout / ".python-version").write_text("3.99\n")
    venv.create(checkout / ".venv")

    result = run_make(checkout, f"PYTHON={sys.executable}")

    assert result.returncode != 0
    assert "Tidings needs 3.99 or newer" in result.stderr
    assert (checkout / ".venv/pyvenv.cfg").exists()


@pytest.fixture
def uv_arguments_file(bootstrap, checkout, monkeypatch):
    """Replaces uv with a script that records its arguments, on a machine that has no compiler."""
    write_script(checkout / ".venv/bin/python", f'exec "{sys.executable}" "$@"')
    write_script(checkout / ".venv/bin/uv", 'echo "$@" > uv-arguments')
    monkeypatch.setenv("CC", str(checkout / "cc"))
    monkeypatch.setattr(bootstrap.platform, "system", lambda: "Linux")
    return checkout / "uv-arguments"


@pytest.mark.parametrize("allow_source_builds", [False, True])
def test_dependencies_are_wheels_unless_a_python_is_selected(
    bootstrap, uv_arguments_file, monkeypatch, allow_source_builds
):
    monkeypatch.setattr(bootstrap.platform, "machine", lambda: "x86_64")

    bootstrap.install_dependencies(allow_source_builds)

    assert ("--only-binary=:all:" in uv_arguments_file.read_text()) != allow_source_builds


def test_linux_on_arm_needs_a_compiler_for_faust(bootstrap, checkout, uv_arguments_file, monkeypatch):
    monkeypatch.setattr(bootstrap.platform, "machine", lambda: "aarch64")

    with pytest.raises(bootstrap.BootstrapError, match=r"no wheel for Linux on ARM.*C compiler"):
        bootstrap.install_dependencies(allow_source_builds=False)
    assert not uv_arguments_file.exists()

    write_script(checkout / "cc", "")
    bootstrap.install_dependencies(allow_source_builds=False)
    assert "--no-binary=faust-streaming" in uv_arguments_file.read_text()


@pytest.mark.slow
def test_python_is_downloaded_and_an_old_venv_replaced_without_ensurepip(checkout, tmp_path):

    old_python = Program("Python 3.11", tmp_path / "python-3.11", "python 3.11.*")
    run_steps(old_python.fetch_in_steps())
    shutil.rmtree(old_python.directory / "lib/python3.11/ensurepip")
    subprocess.run(
        [old_python.directory / "bin/python3", "-m", "venv", "--without-pip", checkout / ".venv"], check=True
    )
    (checkout / ".venv/bin/uv").touch()

    result = run_make(
        checkout, PATH=str(old_python.directory / "bin"), XDG_CACHE_HOME=str(tmp_path / "cache")
    )

    assert result.returncode == 0, result.stderr
    assert get_version(checkout / ".venv/bin/python") == REQUIRED_VERSION
    assert (checkout / ".venv/bin/python").resolve().is_relative_to(tmp_path / "cache")
    assert os.access(checkout / ".venv/bin/uv", os.X_OK)
