"""Checks each source's topic, ACLs and reported state, and the schema registry."""

import asyncio
from collections.abc import Collection, Iterator, Sequence

from aiokafka.errors import KafkaError

from tidings.control.doctor.results import Check, Finding, summarize_findings
from tidings.control.sources.models import SourceStatus
from tidings.core.errors import TidingsError
from tidings.kafka import acls, clients
from tidings.registry.decoder import RecordDecoder
from tidings.settings import Settings

_KAFKA_TIMEOUT_SECONDS = 20


async def check_sources(settings: Settings, roles: Collection[str], sources: Sequence[SourceStatus]) -> Check:
    """Return the `sources` check. It fails if the Kafka user lacks an ACL that one of `roles` needs."""
    findings = []
    if sources:
        try:
            async with asyncio.timeout(_KAFKA_TIMEOUT_SECONDS):
                findings += await _check_topics(settings, roles, sources)
        except TidingsError, KafkaError, OSError:
            findings.append(Finding("warn", "The sources' topics were not checked.", "Fix `login` first."))
    try:
        await RecordDecoder(settings).check_registry()
    except TidingsError as error:
        findings.append(Finding("fail", str(error), "Check the registry and TIDINGS_SCHEMA_REGISTRY_URL."))
    findings += _check_states(sources)
    return summarize_findings(
        "sources", findings, "Every source is running." if sources else "There are no sources."
    )


async def _check_topics(
    settings: Settings, roles: Collection[str], sources: Sequence[SourceStatus]
) -> list[Finding]:
    required_acls = acls.get_source_acls(
        settings.topic_prefix,
        roles,
        [source.topic for source in sources],
        writes_audit=any(source.kind == "audit" for source in sources),
    )
    async with clients.open_admin_client(settings) as admin:
        if missing_acls := await acls.find_missing_acls(admin, required_acls):
            detail = f"{acls.describe_principal(settings)} lacks {acls.summarize_missing_acls(missing_acls)}."
            return [Finding("fail", detail, acls.get_grant_hint(settings))]
        # List all topics, because a request for a named topic could auto-create it. The response omits the
        # topics that the Kafka user has no permission to describe.
        missing_topics = {acl.name for acl in required_acls} - set(await admin.list_topics())
    return [
        Finding(
            "fail",
            f"Kafka has no topic {source.topic}, which the source {source.name} reads.",
            f"Create the topic, or run `tidings sources delete {source.name}`.",
        )
        for source in sources
        if source.topic in missing_topics
    ]


def _check_states(sources: Sequence[SourceStatus]) -> Iterator[Finding]:
    for source in sources:
        match source.state:
            case "held":
                yield describe_held_source(source.name)
            case "waiting":
                detail = f"The source {source.name} is waiting. {source.error}"
                yield Finding("fail", detail, "Correct that cause. The source then continues by itself.")
            case "pending":
                detail = f"No sequencer has reported on the source {source.name} in the last minute."
                yield Finding("warn", detail, "Unless the source is new, check that a sequencer is running.")


def describe_held_source(name: str) -> Finding:
    return Finding(
        "warn",
        f"The source {name} is held: a restore brought back an earlier definition.",
        f"Check `tidings sources get {name}`, then save the current definition with `tidings sources put`.",
    )
