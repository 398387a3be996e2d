"""The code under measurement: the working tree, or the source of another commit."""

from dataclasses import dataclass
from pathlib import Path

from tests.support.engine import DEFAULTS, Engine
from tests.upgrade.release import UpgradableEngine, extract_release


@dataclass(frozen=True)
class Build:
    name: str
    source_directory: Path | None = None

    @property
    def is_release(self):
        """Whether the build has the schema of release 0.1.0, and therefore no endpoint options."""
        return bool(self.source_directory) and not any(self.source_directory.glob("**/migrations/0002"))

    def create_engine(self, servers, sink):
        """Returns an engine with default settings. Every build uses the working tree's libraries."""
        addresses, settings = (servers.kafka.bootstrap, servers.postgres.url), dict.fromkeys(DEFAULTS)
        if self.source_directory:
            return UpgradableEngine(addresses, sink, self.source_directory, **settings)
        return Engine(addresses, sink, **settings)


WORKING_TREE = Build("current")


def extract_build(commit, directory):
    return Build(commit, extract_release(directory / "baseline", commit))


async def has_release_schema(engine):
    """Whether the engine's tables and columns have the names of release 0.1.0."""
    return await engine.db.fetchval("select to_regclass('checkpoints') is null")
