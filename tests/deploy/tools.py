"""Third-party programs, each downloaded once into the user's cache."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tidings.local.servers import cache
from tidings.local.servers.steps import run_steps

ROOT = Path(__file__).parents[2]

_CACHE = cache.get_java_program().directory.parent
_PACKAGES = {
    "docker-compose": ("docker-compose", "5.5"),
    "etcd": ("etcd", "3.4"),
    "go": ("go-nocgo", "1.26"),
    "helm": ("kubernetes-helm", "4.2"),
    "kube-apiserver": ("kubernetes-server", "1.34"),
    "nginx": ("nginx", "1.31"),
}
_COLLECTOR_VERSION = "0.165"
_COLLECTOR_MODULES = (
    f"go.opentelemetry.io/collector/otelcol@v{_COLLECTOR_VERSION}.0",
    f"go.opentelemetry.io/collector/receiver/otlpreceiver@v{_COLLECTOR_VERSION}.0",
    f"github.com/open-telemetry/opentelemetry-collector-contrib/exporter/fileexporter@v{_COLLECTOR_VERSION}.1",
)


def get_tool_path(name):
    package, version = _PACKAGES[name]
    return (
        fetch_program(cache.Program(name, _CACHE / f"{package}-{version}", f"{package} {version}.*"))
        / "bin"
        / name
    )


def fetch_program(program):
    run_steps(program.fetch_in_steps())
    return program.directory


def get_java_path():
    return fetch_program(cache.get_java_program()) / "lib/jvm/bin/java"


def get_promtool_path():
    """Uses promtool from PATH, or extracts it from Debian's package. conda-forge's Prometheus lacks it."""
    if installed_path := shutil.which("promtool"):
        return installed_path
    cached_path = _CACHE / "promtool"
    if not cached_path.exists():
        assert shutil.which("apt-get"), "Put promtool, which comes with Prometheus, on PATH."
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as directory:
            run_command("apt-get", "download", "prometheus", cwd=directory)
            run_command("dpkg-deb", "--extract", *Path(directory).glob("*.deb"), directory)
            Path(directory, "usr/bin/promtool").replace(cached_path)
    return cached_path


def get_collector_path():
    """Builds the OpenTelemetry Collector. conda-forge has none, and its Jaeger does not accept OTLP."""
    cached_path = _CACHE / f"otelcol-{_COLLECTOR_VERSION}"
    if not cached_path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        go, environ = (
            shutil.which("go") or get_tool_path("go"),
            os.environ | {"CGO_ENABLED": "0", "GOROOT": ""},
        )
        with tempfile.TemporaryDirectory(dir=_CACHE) as directory:
            shutil.copy(Path(__file__).parent / "collector/main.go", directory)
            for arguments in (
                ["mod", "init", "otelcol"],
                ["get", *_COLLECTOR_MODULES, "."],
                ["build", "-trimpath", "-gcflags=all=-N -l", "-ldflags=-w"],  # unoptimized, to compile faster
            ):
                run_command(go, *arguments, cwd=directory, env=environ)
            Path(directory, "otelcol").replace(cached_path)
    return cached_path


def run_command(*command, **options):
    """Returns the standard output of `command`, which must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
