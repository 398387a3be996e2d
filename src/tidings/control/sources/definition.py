"""Validates a source's definition. Each `RequestError` message begins with the name of the invalid field."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from aiokafka.errors import KafkaError
from msgspec import Raw

from tidings.control.sources.models import SourceFields
from tidings.control.sources.record_template import check_record_template
from tidings.core.errors import UnavailableError
from tidings.core.expressions import build_field_error
from tidings.core.sources import Source, SourceMapper
from tidings.kafka import acls, clients
from tidings.kafka.source_topics import TopicForbiddenError, TopicNotFoundError
from tidings.kafka.topology import load_topics
from tidings.settings import Settings

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_TOPIC = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]{1,249}")  # the topic names that Kafka accepts


def build_definition(topic_prefix: str, name: str, fields: SourceFields) -> Source:
    """Validate `name` and `fields`, and return the source. Checks that need I/O are left to the caller."""
    if not _NAME.fullmatch(name):
        raise build_field_error(
            "name", "must be 1 to 100 letters, digits, `.`, `_` or `-`, and begin with a letter or a digit"
        )
    check_topic_name(topic_prefix, fields.topic)
    filter_text = _compact_json(fields.filter)
    source = Source(
        name=name,
        topic=fields.topic,
        kind=fields.kind,
        start=fields.start,
        tombstones=fields.tombstones,
        filter=None if filter_text in ("null", "{}") else filter_text,
        record=_compact_json(fields.record),
    )
    check_record_template(source.kind, source.record)
    SourceMapper(source)  # validates the filter
    return source


def check_topic_name(topic_prefix: str, topic: str) -> None:
    if not _TOPIC.fullmatch(topic):
        raise build_field_error("topic", "must be 1 to 249 letters, digits, `.`, `_` or `-`")
    if topic.startswith("__"):
        raise build_field_error("topic", f"is `{topic}`, which is internal to Kafka")
    if topic in (f"{topic_prefix}.{name}" for name in load_topics()):
        raise build_field_error("topic", f"is `{topic}`, which is one of this installation's own topics")


def _compact_json(value: Raw) -> str:
    """Return `value` as minified JSON. Numbers are copied verbatim, so they lose no precision."""
    return msgspec.json.format(value, indent=-1).decode()


@asynccontextmanager
async def require_readable_topic(settings: Settings, topic: str) -> AsyncIterator[None]:
    """Check the ACLs of `topic`, and convert the Kafka errors that the `async with` block raises.

    Raises `RequestError` if `topic` is missing or forbidden, and `UnavailableError` for another Kafka error.
    """
    try:
        async with clients.open_admin_client(settings) as admin:
            if await acls.find_missing_acls(admin, [acls.build_source_topic_acl(topic)]):
                raise TopicForbiddenError(topic)
        yield
    except TopicNotFoundError:
        raise build_field_error("topic", f"is `{topic}`, but Kafka has no such topic") from None
    except TopicForbiddenError:
        raise build_field_error(
            "topic",
            f"is `{topic}`, on which the Kafka principal lacks Describe or Read."
            f" {acls.get_grant_hint(settings).removesuffix('.')} with `--source-topic {topic}`",
        ) from None
    except KafkaError as error:
        raise UnavailableError(f"Kafka failed a request for the topic {topic}: {error!r}") from None
