"""Schema migrations, and the start-up check that the database matches the settings."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import asyncpg

from tidings.core.encryption import Keyring
from tidings.core.errors import ConfigurationError
from tidings.core.partition_growth import DEFAULT_PARTITION_COUNT
from tidings.settings import Settings
from tidings.storage import partition_growth
from tidings.storage.pool import Connection, Db

KEY_CHECK = "key_check"  # the associated data for encrypting `installation.key_check`
_MIGRATE_LOCK = 0x71D1_0001


@cache
def read_migrations() -> dict[int, str]:
    """Map each migration's version to its SQL. The files of one migration are concatenated in name order."""
    return {
        int(directory.name): "\n".join(
            file.read_text("utf-8") for file in sorted(directory.iterdir(), key=str)
        )
        for directory in sorted(files("tidings.storage").joinpath("migrations").iterdir(), key=str)
    }


async def get_applied_versions(db: Db) -> set[int]:
    if not await db.fetchval("select to_regclass('migrations') is not null"):
        return set()
    return {row["version"] for row in await db.fetch("select version from migrations")}


async def apply_migrations(tx: Connection, settings: Settings) -> list[int]:
    """Apply the missing migrations and return their versions. A concurrent call blocks until `tx` ends."""
    await tx.execute("select pg_advisory_xact_lock($1)", _MIGRATE_LOCK)
    await tx.execute("create table if not exists migrations (version int primary key)")
    applied_versions = await get_applied_versions(tx)
    reject_newer_schema(max(applied_versions, default=0))
    missing = {version: sql for version, sql in read_migrations().items() if version not in applied_versions}
    for version, sql in missing.items():
        try:
            await tx.execute(sql)
        except asyncpg.DuplicateTableError as error:
            raise ConfigurationError(
                f"TIDINGS_DATABASE_URL must name a database that only Tidings uses: {error}."
            ) from None
        await tx.execute("insert into migrations values ($1)", version)
    await tx.execute(
        "insert into installation (topic_prefix, partition_count) values ($1, $2) on conflict do nothing",
        settings.topic_prefix,
        settings.partitions or DEFAULT_PARTITION_COUNT,
    )
    # Reject a decrease of the partition count now, because the commit stops the previous release's workers.
    (await partition_growth.get_counts(tx)).reject_lower_count(settings.partitions)
    if missing:  # a new revision makes every running worker check the schema version
        await tx.execute("update installation set revision = revision + 1")
    return list(missing)


class Installation(NamedTuple):
    topic_prefix: str
    partitions: int
    key_check: bytes | None  # a ciphertext that `check_database` decrypts to verify the master keys
    now: int  # the database server's time, in Unix milliseconds


async def get_installation(db: Db) -> Installation:
    [row] = await db.fetch("select topic_prefix, partition_count, key_check, now_ms() from installation")
    return Installation(*row)


def reject_newer_schema(version: int) -> None:
    """Raise ConfigurationError if `version`, the database's latest migration, belongs to a later release."""
    if version > (known_version := max(read_migrations())):
        raise ConfigurationError(
            f"The database at TIDINGS_DATABASE_URL has schema version {version}, and this release of Tidings"
            f" knows only up to version {known_version}. Run the newer release, or restore a backup."
        )


async def require_migrated(db: Db) -> None:
    applied_versions = await get_applied_versions(db)
    if read_migrations().keys() - applied_versions:
        raise ConfigurationError("The database at TIDINGS_DATABASE_URL needs `tidings migrate`.")
    reject_newer_schema(max(applied_versions))


async def check_database(db: Db, settings: Settings) -> int:
    """Check that the database matches `settings`, and return the stored partition count.

    Raises ConfigurationError if a migration is missing or unknown, or if the topic prefix or the master keys
    do not match. The first call that has a master key stores `key_check`, which later calls must decrypt.
    """
    await require_migrated(db)
    stored = await get_installation(db)
    if stored.topic_prefix != settings.topic_prefix:
        raise ConfigurationError(f"TIDINGS_TOPIC_PREFIX must be {stored.topic_prefix!r} for this database.")
    if settings.master_key:
        keyring = Keyring(settings.decode_master_keys())
        ciphertext = stored.key_check or await db.fetchval(
            "update installation set key_check = coalesce(key_check, $1) returning key_check",
            keyring.encrypt(b"", KEY_CHECK),
        )
        keyring.decrypt(ciphertext, KEY_CHECK)
    return stored.partitions
