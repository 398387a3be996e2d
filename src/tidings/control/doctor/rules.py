"""The rules that `tidings doctor` applies to topics, clocks and stages. No I/O."""

from collections.abc import Iterator, Mapping, Sequence

from tidings.control.doctor.results import Finding
from tidings.control.erasure.marker_topic import InvalidRecord
from tidings.control.lag import get_stage_lag_seconds
from tidings.core import clock
from tidings.core.offsets import Checkpoint, PartitionId
from tidings.core.partition_growth import PartitionCounts
from tidings.kafka.metadata import ClusterMetadata
from tidings.kafka.reader import build_out_of_range_error
from tidings.kafka.topology import MIN_INSYNC_REPLICAS, load_topics

STALL_THRESHOLD_SECONDS = 60
LAG_WARNING_SECONDS = 15  # an idle stage lags by up to about 4 s
ROUND_TRIP_WARNING_MS = 10
MAX_LISTED_OFFSETS = 10
SKEW_WARNING_SECONDS = 2
# Must be less than `RECOVERY_LOOKBACK_MS` (15 s), the clock skew that the sender's crash recovery tolerates.
SKEW_FAILURE_SECONDS = 10
RETENTION_WARNING_MS = 7 * clock.DAY_MS
RETENTION_FAILURE_MS = clock.DAY_MS

_MIGRATE_FIX = "Run `tidings migrate`."
_NTP_FIX = "Run NTP on the hosts of Tidings, Kafka and PostgreSQL."


def _format_config_fix(topic: str, key: str, value: str) -> str:
    command = f"kafka-configs.sh --bootstrap-server HOST:PORT --alter --topic {topic}"
    return f"Set {key}={value} on {topic}: {command} --add-config {key}={value}"


def check_replication(metadata: ClusterMetadata, prefix: str) -> Iterator[Finding]:
    if metadata.broker_count == 1:
        yield Finding(
            "warn", "One broker holds the only copy of every record.", "In production, run three brokers."
        )
    for short_name, partitions in metadata.partitions.items():
        name, config = f"{prefix}.{short_name}", metadata.topic_configs[short_name]
        # Default to 0 for Redpanda, which uses a majority quorum and does not report `min.insync.replicas`.
        min_in_sync = int(config.get(MIN_INSYNC_REPLICAS, 0))
        replica_count = min(len(partition["replicas"]) for partition in partitions)
        in_sync_count = min(len(partition["isr"]) for partition in partitions)
        if any(partition["leader"] < 0 for partition in partitions):
            yield Finding("fail", f"A partition of {name} has no leader.", "Start the brokers that are down.")
        elif in_sync_count < min_in_sync:
            detail = f"{name} has {in_sync_count} in-sync replicas, and min.insync.replicas is {min_in_sync}."
            yield Finding("fail", detail, "Start the brokers that are down, or add replicas.")
        elif in_sync_count < replica_count:
            yield Finding("warn", f"A replica of {name} is out of sync.", "Check the broker that hosts it.")
        elif replica_count < min(3, metadata.broker_count):
            detail = (
                f"{name} has a replication factor of {replica_count}, on {metadata.broker_count} brokers."
            )
            yield Finding("warn", detail, "Add replicas with kafka-reassign-partitions.sh.")
        elif replica_count >= 3 and min_in_sync == 1:
            detail = f"{name} acknowledges a record that only one broker holds."
            yield Finding("warn", detail, _format_config_fix(name, MIN_INSYNC_REPLICAS, "2"))
        if config.get(key := "unclean.leader.election.enable") == "true":
            yield Finding(
                "fail",
                f"{name} may elect a leader that lacks records.",
                _format_config_fix(name, key, "false"),
            )


def check_retention(metadata: ClusterMetadata, prefix: str) -> Iterator[Finding]:
    for short_name, config in metadata.topic_configs.items():
        name, declared = f"{prefix}.{short_name}", load_topics()[short_name].config
        config = declared | config  # if the broker omits a setting, assume the declared value
        if (policy := config["cleanup.policy"]) != (expected_policy := declared["cleanup.policy"]):
            yield Finding(
                "fail", f"{name} has cleanup.policy={policy}, and needs {expected_policy}.", _MIGRATE_FIX
            )
        elif policy == "delete":
            if 0 <= (retention_ms := int(config["retention.ms"])) < RETENTION_WARNING_MS:
                yield Finding(
                    "fail" if retention_ms < RETENTION_FAILURE_MS else "warn",
                    f"{name} keeps records for {retention_ms / clock.HOUR_MS:.1f} hours:"
                    " a longer outage loses them.",
                    _format_config_fix(name, "retention.ms", declared["retention.ms"]),
                )
            if int(config["retention.bytes"]) >= 0:
                detail = f"{name} has size-based retention, which tidings_retention_headroom_seconds ignores."
                yield Finding("warn", detail, _format_config_fix(name, "retention.bytes", "-1"))


def check_record_size(metadata: ClusterMetadata, prefix: str) -> Iterator[Finding]:
    for short_name, config in metadata.topic_configs.items():
        name, key = f"{prefix}.{short_name}", "max.message.bytes"
        if key in config and int(config[key]) < int(required_bytes := load_topics()[short_name].config[key]):
            detail = f"{name} has {key}={config[key]}, so a large record could stall a stage."
            yield Finding("fail", detail, _format_config_fix(name, key, required_bytes))


def check_partition_count(counts: PartitionCounts, configured_count: int | None) -> Iterator[Finding]:
    if counts.target:
        yield Finding("fail", counts.describe_growth(), _MIGRATE_FIX)
    elif mismatch := counts.describe_mismatch(configured_count):
        yield Finding("warn", mismatch, "No role starts with this value.")


def check_partitions(
    metadata: ClusterMetadata, prefix: str, configured_count: int | None
) -> Iterator[Finding]:
    for short_name, topic in load_topics().items():
        name = f"{prefix}.{short_name}"
        partition_count = len(metadata.partitions.get(short_name, ()))
        expected_count = topic.partitions or configured_count
        if not partition_count:
            yield Finding("fail", f"There is no topic {name}.", _MIGRATE_FIX)
        elif expected_count and partition_count < expected_count:
            yield Finding(
                "fail", f"{name} has {partition_count} of its {expected_count} partitions.", _MIGRATE_FIX
            )
        elif expected_count and partition_count > expected_count:
            detail = f"{name} has {partition_count} partitions, but Tidings uses only {expected_count}."
            yield Finding("warn", detail, "To use them, raise TIDINGS_PARTITIONS and run `tidings migrate`.")


def check_clocks(
    metadata: ClusterMetadata | None, prefix: str, database_skew_ms: int | None
) -> Iterator[Finding]:
    if database_skew_ms and (skew_seconds := abs(database_skew_ms) / clock.SECOND_MS) > SKEW_WARNING_SECONDS:
        direction = "ahead of" if database_skew_ms > 0 else "behind"
        detail = f"PostgreSQL's clock is {skew_seconds:.0f} s {direction} this host's clock."
        yield Finding("fail" if skew_seconds > SKEW_FAILURE_SECONDS else "warn", detail, _NTP_FIX)
    if metadata is None:
        return
    for short_name, config in metadata.topic_configs.items():
        if config.get("message.timestamp.type") not in (None, "LogAppendTime"):
            detail = f"{prefix}.{short_name} uses producer timestamps, and needs LogAppendTime."
            yield Finding("fail", detail, _MIGRATE_FIX)
    for short_name in sorted({partition_id.topic for partition_id in metadata.future_timestamp_partitions}):
        yield Finding(
            "fail", f"{prefix}.{short_name} has a record timestamp ahead of this host's clock.", _NTP_FIX
        )


def check_stages(
    stage_checkpoints: Mapping[str, Mapping[PartitionId, Checkpoint]],
    metadata: ClusterMetadata | None,
    now: int,
) -> Iterator[Finding]:
    offset_ranges = metadata.offset_ranges if metadata else {}
    for stage, checkpoints in stage_checkpoints.items():
        start_fix = f"Run `tidings run {stage}`. If the stage is running, read its log or add processes."
        if out_of_range := [
            partition_id
            for partition_id, checkpoint in checkpoints.items()
            if partition_id in offset_ranges and offset_ranges[partition_id].is_out_of_range(checkpoint)
        ]:
            yield Finding(
                "fail",
                str(build_out_of_range_error(stage, out_of_range)),
                f"Run `tidings position reset {stage}`.",
            )
        elif (
            lag_seconds := get_stage_lag_seconds(checkpoints, metadata, now)
        ) > STALL_THRESHOLD_SECONDS and _has_run(checkpoints):
            yield Finding("fail", f"The {stage} is {lag_seconds:,.0f} s behind.", start_fix)
        elif not _has_run(checkpoints):
            has_unread_records = lag_seconds > STALL_THRESHOLD_SECONDS and any(
                offset_ranges[partition_id].end for partition_id in checkpoints.keys() & offset_ranges
            )
            yield Finding(
                "fail" if has_unread_records else "warn", f"The {stage} has not run yet.", start_fix
            )
        elif lag_seconds > LAG_WARNING_SECONDS:
            yield Finding("warn", f"The {stage} is {lag_seconds:,.0f} s behind.", start_fix)


def check_sending(overdue_endpoint_count: int, has_recent_attempt: bool) -> Iterator[Finding]:
    """Warn if deliveries are overdue and the sender has made no recent attempt.

    The sender's lag does not reveal this problem, because the sender advances its checkpoint even when it
    only moves unsent deliveries to the backlog.
    """
    if overdue_endpoint_count and not has_recent_attempt:
        detail = (
            f"Deliveries are overdue for {overdue_endpoint_count} endpoint(s), and the sender has made"
            f" no attempt in {STALL_THRESHOLD_SECONDS} s."
        )
        yield Finding("warn", detail, "Read the sender's log, and the backlogs in `tidings status`.")


def check_round_trip(round_trip_ms: float) -> Iterator[Finding]:
    if round_trip_ms > ROUND_TRIP_WARNING_MS:
        detail = (
            f"A round trip to PostgreSQL takes {round_trip_ms:.0f} ms from this host, which slows every role."
        )
        yield Finding("warn", detail, "Run Tidings in the same region as PostgreSQL.")


def check_markers(invalid_records: Sequence[InvalidRecord], prefix: str) -> Iterator[Finding]:
    if not invalid_records:
        return
    offsets = ", ".join(str(record.offset) for record in invalid_records[:MAX_LISTED_OFFSETS])
    if (count := len(invalid_records)) == 1:
        summary = f"an invalid record at offset {offsets}"
    else:
        summary = f"invalid records at offsets {offsets} ({count} in all)"
    fix = "No repair is needed: every role skips invalid records. Check who may write to this topic."
    yield Finding("warn", f"{prefix}.markers has {summary}: {invalid_records[0].reason}", fix)


def _has_run(checkpoints: Mapping[PartitionId, Checkpoint]) -> bool:
    return any(checkpoint.watermark for checkpoint in checkpoints.values())


def describe_held_endpoint(endpoint_id: str, owner: str, lost_credentials: Sequence[str]) -> Finding:
    return Finding(
        "warn",
        f"A restore reverted the {' and '.join(lost_credentials)} of the endpoint {endpoint_id} of {owner}.",
        "Its deliveries wait until its owner rotates the secret, or sets the URL again. `tidings migrate`"
        " lists every such endpoint.",
    )
