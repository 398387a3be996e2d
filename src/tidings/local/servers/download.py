"""Downloads one program into the cache. `Program.fetch_in_steps` runs this module as a child process."""

import hashlib
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from jgo.maven import Artifact, MavenContext

from tidings.core.errors import TidingsError
from tidings.local.servers.cache import JAR_PINS
from tidings.local.servers.prefix import install_and_exit, install_conda_package


def install_program(source: str, prefix: Path, download_directory: Path) -> None:
    """Install a program into `prefix`. `source` is a conda-forge requirement, or `jars` for JAR_PINS."""
    if source == "jars":
        pins = [line.split() for line in JAR_PINS.read_text().splitlines() if not line.startswith("#")]
        install_jars(dict(pins), prefix, MavenContext(repo_cache=download_directory, timeout=60))
    else:
        install_conda_package(source, prefix, download_directory)


def install_jars(checksums: dict[str, str], directory: Path, maven: MavenContext) -> None:
    """Download each jar into `directory`. `checksums` maps Maven coordinates to the expected SHA-256."""

    def install_jar(coordinates: str) -> None:
        group, artifact, version = coordinates.split(":")
        jar = _download_artifact(maven.project(group, artifact).at_version(version).artifact())
        if hashlib.sha256(jar.read_bytes()).hexdigest() != checksums[coordinates]:
            raise TidingsError(f"{jar.name} does not match its pinned checksum")
        shutil.copy(jar, directory)

    with ThreadPoolExecutor(max_workers=4) as pool:
        list(pool.map(install_jar, checksums))


def _download_artifact(artifact: Artifact) -> Path:
    """Download `artifact`, and retry up to twice after an OSError, which includes network errors."""
    for delay_seconds in (0.5, 2):
        try:
            return Path(artifact.resolve())
        except OSError:
            artifact.cached_path.unlink(missing_ok=True)
            time.sleep(delay_seconds)
    return Path(artifact.resolve())


if __name__ == "__main__":
    install_and_exit(Path(sys.argv[2]), partial(install_program, sys.argv[1]))
