"""Copies a local PostgreSQL cluster through an SQL file, which works across major versions."""

import mmap
from pathlib import Path
from urllib.parse import urlsplit

from tidings.local.servers.process import Process
from tidings.local.servers.steps import Steps


def dump_cluster(bin_directory: Path, url: str, dump_file: Path, log_file: Path) -> Steps:
    dump_file.touch(mode=0o600)
    command: list[str | Path] = [bin_directory / "pg_dumpall", f"--file={dump_file}"]
    yield from Process("pg_dumpall", log_file).run_command(command, env=_build_client_environment(url))
    # Comment out the superuser's `CREATE ROLE`, because `initdb` creates that role in the new cluster.
    with dump_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        offset = content.find(f"CREATE ROLE {urlsplit(url).username};".encode())
        content[offset : offset + 2] = b"--"


def restore_cluster(bin_directory: Path, url: str, dump_file: Path, log_file: Path) -> Steps:
    """Run `dump_file` with psql, stopping at the first failed statement."""
    options = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", f"--file={dump_file}", "--output=/dev/null"]
    yield from Process("psql", log_file).run_command(
        [bin_directory / "psql", *options], env=_build_client_environment(url)
    )


def _build_client_environment(url: str) -> dict[str, str]:
    """Return `url` as libpq environment variables, because command-line arguments are world-readable."""
    parts = urlsplit(url)
    return {
        "LC_ALL": "C",
        "PGHOST": str(parts.hostname),
        "PGPORT": str(parts.port),
        "PGUSER": str(parts.username),
        "PGPASSWORD": str(parts.password),
        "PGDATABASE": parts.path.lstrip("/"),
    }
