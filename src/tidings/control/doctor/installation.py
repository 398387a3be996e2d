"""Checks an installation. A failed check blocks only the checks that depend on it."""

import asyncio
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import asyncpg
from aiokafka.errors import KafkaError

from tidings.control.doctor import queries, rules
from tidings.control.doctor.cluster_id import check_cluster
from tidings.control.doctor.results import Check, Finding, summarize_findings
from tidings.control.doctor.sources import check_sources
from tidings.control.erasure.marker_topic import read_marker_topic
from tidings.control.installation import rekey_queries
from tidings.control.installation.rekey import can_decrypt
from tidings.control.kafka_cluster import fetch_cluster_id
from tidings.control.sources.models import SourceStatus
from tidings.control.sources.service import list_source_statuses
from tidings.core import clock
from tidings.core.encryption import Keyring
from tidings.core.errors import TidingsError
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.kafka import acls, clients
from tidings.kafka.metadata import ClusterMetadata, fetch_cluster_metadata
from tidings.kafka.reader import open_reader
from tidings.kafka.topology import STAGE_TOPICS, load_topics
from tidings.settings import Settings
from tidings.storage import checkpoints, config_changes, kafka_cluster, partition_growth, schema
from tidings.storage.pool import UNAVAILABLE_ERRORS, Db, Pool, open_pool

KAFKA_TIMEOUT_SECONDS = 20

# Maps each check to its prerequisite, in report order. If a check could not run, the report names the
# prerequisite that blocked the check.
_PREREQUISITES = {
    "login": None,
    "ACLs": "login",
    "cluster": "migrations",
    "replication": "ACLs",
    "retention": "ACLs",
    "record size": "ACLs",
    "partitions": "ACLs",
    "markers": "partitions",
    "database": None,
    "migrations": "database",
    "master key": "migrations",
    "held endpoints": "migrations",
    "clocks": "migrations",
    "stalled stages": "migrations",
    "sources": "migrations",
}


@dataclass
class _CheckContext:
    settings: Settings
    checks: dict[str, Check] = field(default_factory=dict)
    metadata: ClusterMetadata | None = None
    cluster_state: kafka_cluster.ClusterState | None = None
    partitions: int | None = None  # the partition count that is stored in the `installation` table
    partition_findings: list[Finding] = field(default_factory=list)
    database_skew_ms: int | None = None  # positive if PostgreSQL's clock is ahead of this host's clock
    stage_checkpoints: dict[str, dict[PartitionId, Checkpoint]] = field(default_factory=dict)
    checkpoints_read_at: int = 0
    sources: list[SourceStatus] | None = None  # None if the tables could not be read
    overdue_endpoint_count: int = 0
    # True if the `attempts` topic has a record from the last STALL_THRESHOLD_SECONDS. Also True if the topic
    # was not read, because no endpoint is overdue or because Kafka could not be queried.
    has_recent_attempt: bool = True

    def add_check(self, check: Check) -> None:
        self.checks[check.name] = check

    def get_check(self, name: str) -> Check:
        """Return the result of the check `name`.

        If the check did not run, return a warning that names the blocking prerequisite.
        """
        if name in self.checks:
            return self.checks[name]
        blocker = name
        while blocker not in self.checks:
            blocker = _PREREQUISITES[blocker] or ""
        return Check(name, "warn", "Not checked.", f"Fix `{blocker}` first.")


async def run_checks(settings: Settings, roles: Collection[str]) -> list[Check]:
    """Run every check. The configured Kafka user must have the ACLs of each role in `roles`."""
    context = _CheckContext(settings)
    prefix = settings.topic_prefix
    # Read the checkpoints before Kafka's end offsets. Otherwise a checkpoint could exceed its end offset.
    await _check_database(context)
    await _check_kafka(context, roles)
    metadata = context.metadata
    if metadata:
        partitions_check = summarize_findings(
            "partitions",
            [*context.partition_findings, *rules.check_partitions(metadata, prefix, context.partitions)],
            "Every topic has all its partitions.",
        )
        context.add_check(partitions_check)
        for name, rule, ok_detail in (
            ("replication", rules.check_replication, "Every replica is in sync."),
            ("retention", rules.check_retention, "Every topic retains records for a week or more."),
            ("record size", rules.check_record_size, "Every topic accepts the maximum record size."),
        ):
            unchecked = Check(name, "warn", "Not checked.", "Fix `partitions` first.")
            context.add_check(
                summarize_findings(name, rule(metadata, prefix), ok_detail)
                if metadata.partitions
                else unchecked
            )
    clocks_check = summarize_findings(
        "clocks",
        rules.check_clocks(metadata, prefix, context.database_skew_ms),
        "No clock skew was detected.",
    )
    if context.database_skew_ms is not None or clocks_check.status != "ok":
        context.add_check(clocks_check)
    if context.stage_checkpoints:
        findings = [
            *rules.check_stages(context.stage_checkpoints, metadata, context.checkpoints_read_at),
            *rules.check_sending(context.overdue_endpoint_count, context.has_recent_attempt),
        ]
        context.add_check(summarize_findings("stalled stages", findings, "No stage is lagging."))
    if context.sources is not None:
        context.add_check(await check_sources(settings, roles, context.sources))
    return [context.get_check(name) for name in _PREREQUISITES]


async def _check_kafka(context: _CheckContext, roles: Collection[str]) -> None:
    settings = context.settings
    try:
        async with asyncio.timeout(KAFKA_TIMEOUT_SECONDS), clients.open_admin_client(settings) as admin:
            missing_acls = await acls.find_missing_role_acls(admin, settings, roles)
            describe_acls = [
                acls.Acl("topic", clients.get_topic_name(settings, name), ["DescribeConfigs"])
                for name in load_topics()
            ]
            denied_describe_acls = await acls.find_missing_acls(admin, describe_acls)
            context.add_check(_check_login(settings))
            if context.cluster_state:
                context.add_check(check_cluster(context.cluster_state, await fetch_cluster_id(settings)))
            if missing_acls:
                detail = (
                    f"{acls.describe_principal(settings)} lacks {acls.summarize_missing_acls(missing_acls)}."
                )
                context.add_check(Check("ACLs", "fail", detail, acls.get_grant_hint(settings)))
            elif denied_describe_acls:
                detail = "No ACL is missing, but this user may not describe the topics' configuration."
                context.add_check(
                    Check("ACLs", "warn", detail, "Run `tidings doctor` as the operator's user.")
                )
            else:
                context.add_check(Check("ACLs", "ok", "No ACL is missing."))
            if not denied_describe_acls:
                context.metadata = await fetch_cluster_metadata(settings)
                await _check_markers_and_attempts(
                    context, context.metadata, can_read_markers=not missing_acls
                )
    except (TidingsError, KafkaError, OSError) as error:
        context.checks.pop("ACLs", None)
        detail = str(error) or f"Kafka did not respond in {KAFKA_TIMEOUT_SECONDS} s."
        fix = "Check the TIDINGS_KAFKA_ settings, and that every broker's advertised address is reachable."
        context.add_check(Check("login", "fail", detail, fix))
        context.add_check(Check("cluster", "warn", "Not checked.", "Fix `login` first."))


async def _check_markers_and_attempts(
    context: _CheckContext, metadata: ClusterMetadata, *, can_read_markers: bool
) -> None:
    """Validate the `markers` records. If an endpoint is overdue, also set `context.has_recent_attempt`."""
    settings = context.settings
    if not can_read_markers:
        context.add_check(Check("markers", "warn", "Not checked.", "Fix `ACLs` first."))
    elif PartitionId("markers", 0) in metadata.offset_ranges:
        invalid_records = (await read_marker_topic(settings)).invalid_records
        findings = rules.check_markers(invalid_records, settings.topic_prefix)
        context.add_check(
            summarize_findings("markers", findings, "Every record of the markers topic is valid.")
        )
    if context.overdue_endpoint_count:
        since = clock.get_time_ms() - rules.STALL_THRESHOLD_SECONDS * clock.SECOND_MS
        async with open_reader(settings) as reader:
            partition_ids = [
                partition_id for partition_id in metadata.offset_ranges if partition_id.topic == "attempts"
            ]
            context.has_recent_attempt = await reader.has_records_since(partition_ids, since)


def _check_login(settings: Settings) -> Check:
    protocol = settings.kafka_security_protocol
    if not (protocol.startswith("SASL") or settings.kafka_cert_file):
        detail = "Kafka needs no authentication, so any client can publish for any tenant."
        return Check(
            "login", "warn", detail, "In production, set TIDINGS_KAFKA_SECURITY_PROTOCOL and a user."
        )
    if not protocol.endswith("SSL"):
        detail = "Logged in to Kafka, but the connection is not encrypted."
        return Check("login", "warn", detail, "Set TIDINGS_KAFKA_SECURITY_PROTOCOL=SASL_SSL.")
    if (settings.kafka_oauth_token_url or "").startswith("http:"):
        detail = "Logged in to Kafka, but the client secret reaches the token server unencrypted."
        return Check("login", "warn", detail, "Use https:// in TIDINGS_KAFKA_OAUTH_TOKEN_URL.")
    return Check("login", "ok", f"Logged in to Kafka with {protocol}.")


async def _check_database(context: _CheckContext) -> None:
    try:
        async with open_pool(context.settings, timeout=10) as db:
            findings = rules.check_round_trip(await queries.measure_round_trip_ms(db))
            context.add_check(summarize_findings("database", findings, "PostgreSQL is reachable."))
            await _check_tables(context, db)
    except (TidingsError, asyncpg.PostgresError, *UNAVAILABLE_ERRORS) as error:
        fix = "Check TIDINGS_DATABASE_URL, that PostgreSQL is running, and that its user owns the tables."
        context.add_check(Check("database", "fail", str(error) or "PostgreSQL stopped responding.", fix))
        context.checks.pop("migrations", None)


async def _check_tables(context: _CheckContext, db: Pool) -> None:
    settings = context.settings
    applied_versions = await schema.get_applied_versions(db)
    known_versions = schema.read_migrations().keys()
    if missing := known_versions - applied_versions:
        detail = f"Migration {min(missing)} has not been applied."
        return context.add_check(Check("migrations", "fail", detail, "Run `tidings migrate`."))
    if applied_versions - known_versions:
        detail = "A newer Tidings has migrated this database."
        return context.add_check(Check("migrations", "fail", detail, "Upgrade this copy of Tidings."))
    query_started_at = clock.get_time_ms()
    installation = await schema.get_installation(db)
    query_ended_at = clock.get_time_ms()
    if installation.topic_prefix != settings.topic_prefix:
        fix = f"Set TIDINGS_TOPIC_PREFIX={installation.topic_prefix}, or use another database."
        return context.add_check(
            Check("migrations", "fail", "This database was created with another topic prefix.", fix)
        )
    context.add_check(summarize_findings("migrations", [], "The tables are up to date."))
    context.cluster_state = await kafka_cluster.get_state(db)
    context.partitions = installation.partitions
    context.partition_findings = list(
        rules.check_partition_count(await partition_growth.get_counts(db), settings.partitions)
    )
    context.database_skew_ms = installation.now - min(max(installation.now, query_started_at), query_ended_at)
    context.add_check(await _check_master_key(db, settings, installation.key_check))
    held = [
        rules.describe_held_endpoint(*row)
        for row in await config_changes.list_endpoints_with_lost_credentials(db)
    ]
    context.add_check(summarize_findings("held endpoints", held, "No secret or URL was lost in a restore."))
    due_before = installation.now - rules.STALL_THRESHOLD_SECONDS * clock.SECOND_MS
    context.overdue_endpoint_count = await queries.count_overdue_endpoints(db, due_before)
    context.stage_checkpoints = {
        stage: await checkpoints.read_checkpoints(db, stage) for stage in STAGE_TOPICS
    }
    context.checkpoints_read_at = clock.get_time_ms()
    context.sources = await list_source_statuses(db)
    return None


async def _check_master_key(db: Db, settings: Settings, key_check: bytes | None) -> Check:
    if not settings.master_key:
        fix = "Use the same key as `api` and `sender`. For a new installation: openssl rand -base64 32"
        return Check("master key", "fail", "TIDINGS_MASTER_KEY is not set.", fix)
    keys = settings.decode_master_keys()
    full_keyring, primary_keyring = Keyring(keys), Keyring(keys[:1])
    undecryptable_ids, outdated_count = [], 0
    async for rows in rekey_queries.iterate_secret_batches(db):
        for internal_id, endpoint_id, _, ciphertext in rows:
            if not can_decrypt(primary_keyring, ciphertext, internal_id):
                outdated_count += 1
                if not can_decrypt(full_keyring, ciphertext, internal_id):
                    undecryptable_ids.append(endpoint_id)

    def check_keys() -> Iterator[Finding]:
        restore_fix = "Add the missing key to TIDINGS_MASTER_KEY, then run `tidings rekey`."
        if key_check and not can_decrypt(full_keyring, key_check, schema.KEY_CHECK):
            yield Finding("fail", "TIDINGS_MASTER_KEY does not hold this database's key.", restore_fix)
        elif undecryptable_ids:
            count = len(undecryptable_ids)
            detail = f"No key decrypts the secret of endpoint {undecryptable_ids[0]} ({count} in all)."
            yield Finding("fail", detail, restore_fix)
        elif outdated_count or (key_check and not can_decrypt(primary_keyring, key_check, schema.KEY_CHECK)):
            yield Finding("warn", "The database still needs an older key.", "Run `tidings rekey`.")
        elif keys[1:]:
            yield Finding(
                "warn", "Only the first key is in use.", "Remove the other keys from TIDINGS_MASTER_KEY."
            )

    return summarize_findings("master key", check_keys(), "The master key decrypts every secret.")
