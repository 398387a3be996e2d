"""Creates `.venv` and installs the locked dependencies. The Makefile runs this, on Python 3.9 or newer."""

from __future__ import annotations

import argparse
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.request import urlopen

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

from tidings.local.servers import prefix  # noqa: E402

VENV = ROOT / ".venv"
LOCK_FILE = ROOT / "requirements.lock"
REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()

# For a Python without `ensurepip`, which Debian packages separately. pip 25 still runs on Python 3.9.
PIP_WHEEL_URL = (
    "https://files.pythonhosted.org/packages/44/3c/"
    "d717024885424591d5376220b5e836c2d5293ce2011523c9de23ff7bf068/pip-25.3-py3-none-any.whl"
)
PIP_WHEEL_SHA256 = "9655943313a94722b7774661c21049070f6bbb0a1516bf02f7c8d5d9201514cd"
DOWNLOAD_TIMEOUT_SECONDS = 60

# Prints `3.14`, or `3.14t` for a free-threaded build, which needs other wheels.
VERSION_SCRIPT = "import sys; print('%d.%d' % sys.version_info[:2] + 't' * ('t' in sys.abiflags))"
TOOLCHAIN_SCRIPT = """
import os, shutil, sysconfig
compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC")).split()[0]
print(bool(shutil.which(compiler)) and os.path.exists(sysconfig.get_path("include") + "/Python.h"))
"""


class BootstrapError(Exception):
    pass


def run_command(*command: str | Path, error_message: str) -> None:
    if subprocess.run(command, cwd=ROOT).returncode:
        raise BootstrapError(error_message)


def evaluate_script(python: str | Path, script: str) -> str | None:
    """The output of `script`, or None if `python` is missing or fails, as an inactive pyenv shim does."""
    try:
        result = subprocess.run([python, "-I", "-c", script], cwd=ROOT, capture_output=True, text=True)
    except OSError:
        return None
    return None if result.returncode else result.stdout.strip()


def find_python() -> str | Path | None:
    candidates = [sys.executable]
    for name in f"python{REQUIRED_VERSION}", "python3":
        candidates += [str(Path(directory, name)) for directory in os.get_exec_path()]
    return next(
        (
            candidate
            for candidate in candidates
            if evaluate_script(candidate, VERSION_SCRIPT) == REQUIRED_VERSION
        ),
        None,
    )


def download_python() -> Path:
    directory = prefix.get_user_cache_directory() / f"python-{REQUIRED_VERSION}"
    if not (directory / prefix.COMPLETE).exists():
        print(f"Fetching Python {REQUIRED_VERSION} into {directory} (first run only)", flush=True)
        locked_version = re.findall(r"^py-rattler==(\S+)", LOCK_FILE.read_text(), re.MULTILINE)[0]
        requirement = f"python {REQUIRED_VERSION}.* *_cp{REQUIRED_VERSION.replace('.', '')}"
        with tempfile.TemporaryDirectory() as installer_venv:
            # `<=`, because the locked release may not support this interpreter.
            create_venv(sys.executable, Path(installer_venv), f"py-rattler<={locked_version}")
            run_command(
                *(Path(installer_venv, "bin/python"), "-I", prefix.__file__, requirement, directory),
                error_message=f"Could not fetch Python {REQUIRED_VERSION} from conda-forge. Check the network"
                f" and HTTPS_PROXY, or install python{REQUIRED_VERSION} on PATH; then try again.",
            )
    return directory / "bin/python3"


def download_pip(directory: Path) -> Path:
    """Returns a path that `python` runs as pip."""
    try:
        with urlopen(PIP_WHEEL_URL, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
            content = response.read()
    except OSError as error:
        raise BootstrapError(f"Could not download {PIP_WHEEL_URL}: {error}") from None
    if hashlib.sha256(content).hexdigest() != PIP_WHEEL_SHA256:
        raise BootstrapError(f"{PIP_WHEEL_URL} does not match its pinned checksum.")
    wheel = directory / "pip.whl"
    wheel.write_bytes(content)
    return wheel / "pip"


def create_venv(python: str | Path, directory: Path, requirement: str) -> None:
    has_ensurepip = evaluate_script(python, "import ensurepip") is not None
    run_command(
        *(python, "-m", "venv", directory, *([] if has_ensurepip else ["--without-pip"])),
        error_message=f"{python} could not create a virtual environment in {directory}.",
    )
    pip: list[str | Path] = ["-m", "pip"] if has_ensurepip else [download_pip(directory)]
    run_command(
        *(directory / "bin/python", *pip, "install", "--quiet", "--disable-pip-version-check"),
        *("--only-binary=:all:", requirement),
        error_message=f"Could not install {requirement} from PyPI. Check the network and HTTPS_PROXY.",
    )


def ensure_venv(use_this_python: bool) -> None:
    """Replaces a `.venv` that is incomplete, or whose interpreter is missing or has another version."""
    expected_version: str | None = REQUIRED_VERSION
    if use_this_python:
        if sys.version_info < tuple(map(int, REQUIRED_VERSION.split("."))):
            raise BootstrapError(
                f"PYTHON is Python {platform.python_version()}, but Tidings needs {REQUIRED_VERSION} or"
                " newer. Leave PYTHON unset to have that version found or downloaded."
            )
        expected_version = evaluate_script(sys.executable, VERSION_SCRIPT)
    if (VENV / "bin/uv").exists() and evaluate_script(
        VENV / "bin/python", VERSION_SCRIPT
    ) == expected_version:
        return
    python = sys.executable if use_this_python else find_python() or download_python()
    # `python` may be in `.venv` itself, when that environment is activated.
    base_python = evaluate_script(python, "import sys; print(sys._base_executable)") or python
    print(f"{'Replacing' if VENV.exists() else 'Creating'} .venv (Python {expected_version})", flush=True)
    if VENV.is_symlink():
        VENV.unlink()
    elif VENV.exists():
        shutil.rmtree(VENV)
    create_venv(base_python, VENV, "uv")


def require_c_toolchain() -> None:
    """Without one, Faust's build succeeds but omits the C extensions that the fan-out needs."""
    reason = "Faust has no wheel for Linux on ARM, so it is compiled from source."
    if evaluate_script(VENV / "bin/python", TOOLCHAIN_SCRIPT) != "True":
        raise BootstrapError(
            f"{reason} That needs a C compiler and Python's headers. Install them (on Debian or Ubuntu:"
            f" apt install build-essential, and python{REQUIRED_VERSION}-dev for the system's Python)"
            " and try again."
        )
    print(reason, flush=True)


def install_dependencies(allow_source_builds: bool) -> None:
    is_linux_arm = (platform.system(), platform.machine()) == ("Linux", "aarch64")
    if is_linux_arm:
        require_c_toolchain()
    print("Installing Tidings and its dependencies into .venv", flush=True)
    error_message = "Could not install the dependencies."
    options = []
    if not allow_source_builds:
        options = ["--only-binary=:all:", "--no-binary=tidings"]
        error_message += (
            " If one has no wheel for this platform, install a C compiler and Rust, and allow source"
            " builds: make PYTHON=.venv/bin/python ..."
        )
        if is_linux_arm:
            options.append("--no-binary=faust-streaming")
    run_command(
        VENV / "bin/uv",
        *("pip", "install", "--quiet", f"--python={VENV}", *options),
        *("--requirement", LOCK_FILE, "--editable", "."),
        error_message=error_message,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["create", "install"])
    parser.add_argument(
        "--this-python",
        action="store_true",
        help="use the running interpreter, and compile the dependencies that have no wheel for it",
    )
    arguments = parser.parse_args()
    try:
        if arguments.action == "create":
            ensure_venv(arguments.this_python)
        else:
            install_dependencies(arguments.this_python)
    except BootstrapError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
