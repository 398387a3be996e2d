"""Types and id validation shared by the published records of every kind."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from tidings.core.errors import InvalidRecordError
from tidings.core.events import Event, Outcome
from tidings.core.json_text import (
    CONTROL_CHARACTER,
    MEMBERS_DECODER,
    decode_json,
    has_member,
    sanitize_text,
)
from tidings.core.unique_keys import UniqueKeyTransaction

MAX_ID_BYTES = 255

# This annotation describes an id in the schemas. `check_id` enforces the limit in bytes.
Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_BYTES)]
# Decoders and schemas accept an integer id. `normalize_ids` converts it, so all other code sees a string.
if TYPE_CHECKING:
    IdOrInteger = str
else:
    IdOrInteger = Id | int


class RecordOrigin(Struct, frozen=True, gc=False):
    """The partition, offset and time at which a record was first appended. Forwarding preserves them."""

    partition: int
    offset: int
    log_append_time: int
    header_id: str | None = None  # the Kafka `id` header; used if the record's value has no id
    internal: bool = False  # published by the engine itself
    forwarded_to: tuple[int, int, int] | None = None  # the partition, offset and time of the forwarded copy

    @classmethod
    def parse(cls, partition_offset: str, log_append_time: int) -> RecordOrigin:
        partition, offset = map(int, partition_offset.split(":"))
        return cls(partition, offset, log_append_time)

    @property
    def partition_offset(self) -> str:
        return f"{self.partition}:{self.offset}"


class ReduceResult(Struct, frozen=True, kw_only=True, gc=False):
    """The result of applying a record to its stream state. `reason` is required if `events` is empty."""

    state: bytes | None = None  # None leaves the stored state unchanged
    events: Sequence[Event] = ()
    outcome: Outcome = "accepted"
    reason: str | None = None


DUPLICATE = ReduceResult(outcome="duplicate", reason="repeated_id")
# The results of the records that `tidings cancel --retract` publishes.
RETRACTION_APPLIED = ReduceResult(reason="retraction")
RETRACTION_OUTDATED = ReduceResult(outcome="suppressed", reason="retraction_outdated")


class Release(Struct, frozen=True, gc=False):
    """A unique key's release, positioned before a given record. See `tidings.core.key_releases`."""

    number: int  # the key's first release is number 1
    token: str
    version: int
    offset: int  # the position of the release in the record's partition
    log_append_time: int


class ParsedRecord[R](Struct, frozen=True, kw_only=True, gc=False):
    """A valid record, with the members that the sequencer needs to partition and deduplicate it."""

    record: R
    owner: str
    id: str | None = None
    subject: str | None = None
    actor: str | None = None
    policy: str | None = None  # set only if the record has a policy id
    stream: str | None = None  # records with the same owner and stream share a state and a partition
    # `resolve_unique_keys` runs on the record's original partition, so the producer's order is preserved.
    # The function returns either the record to reduce or a final `ReduceResult`. It inserts no key for a
    # record that it rejects or finds to be a duplicate.
    resolve_unique_keys: (
        Callable[[UniqueKeyTransaction, ParsedRecord[R], RecordOrigin], ParsedRecord[R] | ReduceResult] | None
    ) = None
    resolve_after_forwarding: bool = False  # also run `resolve_unique_keys` on the stream's partition

    # `resolve_unique_keys` sets the fields below.
    # If True, no key was inserted yet. The function is called again after the reducer accepts the record.
    unique_keys_deferred: bool = False
    subject_erased_until: int = 0  # `until` of the last erasure of `subject` before this record
    stream_erased_until: int = 0  # `until` of the last erasure of `stream` before this record
    subject_release: Release | None = None  # the last release of `subject` before this record
    stream_release: Release | None = None  # the last release of `stream` before this record


def is_id(value: str) -> bool:
    if value.isascii():
        return 0 < len(value) <= MAX_ID_BYTES and value.isprintable()
    return not CONTROL_CHARACTER.search(value) and len(value.encode()) <= MAX_ID_BYTES


def check_id(name: str, value: str | None) -> None:
    if value is not None and not is_id(value):
        raise InvalidRecordError(
            "INVALID_RECORD", f"`{name}` must be 1 to 255 bytes, without control characters."
        )


def normalize_ids(record: Struct, member_names: dict[str, str]) -> None:
    """Validate the id attributes of `record`, and convert integer ids to strings in place.

    `member_names` maps each attribute to its JSON member name, which is used in the error message.
    """
    for attribute, member_name in member_names.items():
        if (value := getattr(record, attribute)) is not None:
            if type(value) is int:
                force_setattr(record, attribute, value := str(value))
            check_id(member_name, value)


def decode_binary_id(value: bytes) -> str:
    """Return a Kafka key or header value as text, or as hex if it has invalid UTF-8 or control characters."""
    text = value.decode(errors="surrogateescape")
    return value.hex() if CONTROL_CHARACTER.search(text) else text


def normalize_member_name(name: str) -> str:
    return name.replace("_", "").lower()


@lru_cache
def _index_member_names(names: tuple[str, ...]) -> dict[str, str]:
    return {normalize_member_name(name): name for name in names}


def check_member_spelling(value: bytes, routing_members: tuple[str, ...]) -> None:
    """Raise InvalidRecordError if one of `routing_members` is present only under a variant spelling.

    A variant differs from the expected name only by case or underscores. If the variant were ignored like
    other unknown members, the event would be routed to the wrong endpoints. A null member counts as absent.
    """
    members, expected_names = decode_json(MEMBERS_DECODER, value), _index_member_names(routing_members)
    for name in members:
        expected = expected_names.get(normalize_member_name(name), name)
        if expected != name and has_member(members, name) and not has_member(members, expected):
            raise InvalidRecordError(
                "INVALID_RECORD",
                f"The record has `{sanitize_text(name)}` and no `{expected}`. Rename it to `{expected}`,"
                " which determines the endpoints that receive the event.",
            )
