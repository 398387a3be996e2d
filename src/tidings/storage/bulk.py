"""Multi-row inserts in a single statement."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import asyncpg

from tidings.storage.pool import Connection, Db

MIN_COPY_ROW_COUNT = 200


class BulkInsert:
    """A callable that inserts many rows into `table` with one statement."""

    def __init__(self, table: str, columns: str, on_conflict: str = "do nothing") -> None:
        """Build the INSERT statement.

        `columns` has the syntax of a table definition: `id uuid, state text`.

        In `on_conflict`, `{every_column}` expands to `<column> = excluded.<column>` for every column.
        """
        names, types = zip(*(column.split() for column in columns.split(",")), strict=True)
        self._table, self._column_names = table.split()[0], list(names)
        # UUIDs are sent as text, which asyncpg encodes without calling the Python codec.
        arrays = (
            f"${number}::{'text[]::uuid' if sql_type == 'uuid' else sql_type}[]"
            for number, sql_type in enumerate(types, 1)
        )
        on_conflict = on_conflict.format(
            every_column=", ".join(f"{name} = excluded.{name}" for name in names)
        )
        self._sql = (
            f"insert into {table} ({', '.join(names)}) select * from unnest({', '.join(arrays)})"
            f" on conflict {on_conflict}"
        )

    async def __call__(self, db: Db, rows: Collection[Sequence[object]]) -> None:
        if rows:
            await db.execute(self._sql, *zip(*rows, strict=True))

    async def copy_or_insert(self, tx: Connection, rows: Collection[Sequence[Any]]) -> list[Any]:
        """Insert `rows` with COPY, which costs half as much as INSERT.

        Uses INSERT if there are fewer than MIN_COPY_ROW_COUNT rows, or if COPY violates a unique constraint.
        Returns the first column of each row that was inserted or updated.
        """
        if not rows:
            return []
        if len(rows) >= MIN_COPY_ROW_COUNT:
            with suppress(asyncpg.UniqueViolationError):
                async with tx.transaction():
                    await tx.copy_records_to_table(self._table, records=rows, columns=self._column_names)
                return [row[0] for row in rows]
        query = f"{self._sql} returning {self._column_names[0]}"
        return [row[0] for row in await tx.fetch(query, *zip(*rows, strict=True))]
