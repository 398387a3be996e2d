"""An engine that first runs an earlier release, and then the working tree on the same database and topics."""

import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

from tests.support.engine import Engine

REPOSITORY = Path(__file__).parents[2]
RELEASE_COMMIT = "a911d72"


def extract_release(directory, commit=RELEASE_COMMIT):
    """Returns the directory to put on PYTHONPATH."""
    if not (REPOSITORY / ".git").exists():
        pytest.skip(f"needs a git clone that has commit {commit}")
    result = subprocess.run(["git", "archive", commit, "src", "streams"], cwd=REPOSITORY, capture_output=True)
    assert result.returncode == 0, f"In a shallow clone, run `git fetch --unshallow`: {result.stderr}"
    with tarfile.open(fileobj=BytesIO(result.stdout)) as archive:
        archive.extractall(directory, filter="data")
    return directory / "src"


class UpgradableEngine(Engine):
    def __init__(self, servers, receiver, release_path, **settings):
        super().__init__(servers, receiver, **settings)
        self._release_path = release_path
        self.select_earlier_release()
        script = "import tidings; print(tidings.__file__)"
        imported_file = subprocess.check_output([sys.executable, "-c", script], env=self.environ, text=True)
        assert Path(imported_file).is_relative_to(release_path)

    def select_earlier_release(self):
        self.environ["PYTHONPATH"] = str(self._release_path)

    async def run_migrations(self):
        await self.run_cli_json("migrate")

    async def upgrade(self):
        del self.environ["PYTHONPATH"]
        await self.run_migrations()
