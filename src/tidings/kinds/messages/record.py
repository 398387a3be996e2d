"""The record that a producer publishes to the messages topic, and its validation."""

from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from tidings.core.config import ApiKey, format_owner
from tidings.core.deduplication import deduplicate_record
from tidings.core.errors import ForbiddenError, InvalidRecordError
from tidings.core.json_text import MEMBERS_DECODER, decode_json
from tidings.core.records import (
    Id,
    IdOrInteger,
    ParsedRecord,
    RecordOrigin,
    check_id,
    check_member_spelling,
    normalize_ids,
)
from tidings.kinds.messages.event_types import RESERVED_PREFIX, TYPE_NAME_RULE, is_valid_type_name

NAME = "messages"


class MessageRecord(Struct, rename="camel", omit_defaults=True, gc=False):
    """An event of any type, for a project's endpoints."""

    project_id: Annotated[IdOrInteger, Meta(description="The project that owns the message.")]
    type: Annotated[Id, Meta(description=f"The event type: {TYPE_NAME_RULE}.")]
    data: Annotated[Raw, Meta(description="Any JSON value. Delivered byte for byte.")]
    id: Annotated[
        IdOrInteger | None, Meta(description="The producer's id. Duplicates are dropped for 24 hours.")
    ] = None
    key: Annotated[IdOrInteger | None, Meta(description="Each key's messages are numbered 1, 2, 3.")] = None


class _ProjectReference(Struct, rename="camel"):
    project_id: str | int | None = None


_RECORD_DECODER = msgspec.json.Decoder(MessageRecord)
_PROJECT_DECODER = msgspec.json.Decoder(_ProjectReference)
_ID_MEMBERS = {"project_id": "projectId", "id": "id", "key": "key"}
_ROUTING_MEMBERS = ("projectId", "type")
_deduplicate = partial(deduplicate_record, NAME)


def parse_record(value: bytes, origin: RecordOrigin) -> ParsedRecord[MessageRecord]:
    try:
        record = decode_json(_RECORD_DECODER, value)
    except InvalidRecordError:
        # Check the spelling only after decoding fails. Every member in _ROUTING_MEMBERS is required, so a
        # misspelled one always causes a decoding error.
        check_member_spelling(value, _ROUTING_MEMBERS)
        raise
    normalize_ids(record, _ID_MEMBERS)
    record_id = record.id or origin.header_id
    check_id("id", record_id)
    if not is_valid_type_name(record.type):
        raise InvalidRecordError("INVALID_RECORD", f"`type` must be {TYPE_NAME_RULE}.")
    if record.type.startswith(RESERVED_PREFIX) and not origin.internal:
        raise InvalidRecordError(
            "RESERVED_TYPE", f"Types that begin with `{RESERVED_PREFIX}` are reserved for operational events."
        )
    owner = format_owner("project", record.project_id)
    return ParsedRecord(
        record=record,
        owner=owner,
        id=record_id,
        subject=record.key,
        stream=record.key,
        resolve_unique_keys=_deduplicate,
    )


def apply_api_key_scope(value: bytes, api_key: ApiKey) -> bytes:
    project_id = decode_json(_PROJECT_DECODER, value).project_id
    if project_id is None:
        check_member_spelling(value, _ROUTING_MEMBERS)
        return msgspec.json.encode({**decode_json(MEMBERS_DECODER, value), "projectId": api_key.project_id})
    if str(project_id) != api_key.project_id:
        raise ForbiddenError("FORBIDDEN", "An API key can publish only to its own project.")
    return value
