"""Backs up and restores an engine's database with PostgreSQL's own tools."""

import asyncio
import os
import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Backup:
    engine: object
    dump_file: Path

    @classmethod
    async def create(cls, engine, dump_file):
        backup = cls(engine, dump_file)
        await backup._run_tool("pg_dump", "--format=custom", f"--file={dump_file}")
        return backup

    async def restore(self):
        await self.engine.db.expire_connections()
        await self.engine.db.execute("drop schema public cascade; create schema public")
        await self._run_tool("pg_restore", "--single-transaction", self.dump_file)

    async def _run_tool(self, name, *arguments):
        """Runs the client program `name` from the server's BINDIR, or else from PATH."""
        query = "select setting from pg_config where name = 'BINDIR'"
        path = os.pathsep.join([await self.engine.db.fetchval(query), os.environ["PATH"]])
        process = await asyncio.create_subprocess_exec(
            shutil.which(name, path=path) or name, "--dbname", self.engine.settings.database_url, *arguments
        )
        assert await process.wait() == 0
