"""Validates records before they are published: parses them as the sequencer does, and checks `policyId`."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple
from zlib import crc32

from tidings.core import clock
from tidings.core.config import ApiKey, split_owner
from tidings.core.documents import is_single_record, split_document
from tidings.core.envelopes import MAX_RECORDS, unwrap_record
from tidings.core.errors import InvalidRecordError, RequestError
from tidings.core.kind import Kind
from tidings.core.records import RecordOrigin
from tidings.kafka.sticky_partitioner import StickyPartitioner
from tidings.kafka.topology import get_partition
from tidings.runtime import Runtime
from tidings.storage import tenants

_partitioner = StickyPartitioner()


class ValidatedRecord(NamedTuple):
    partition: int
    key: bytes | None
    value: bytes


def split_request_body(document: bytes) -> list[bytes]:
    """Split the request body `document` into records.

    Raises RequestError if `document` is empty or invalid, or as soon as MAX_RECORDS is exceeded.
    """
    if is_single_record(record := document.rstrip(b" \t\r\n")):
        return [record]
    values: list[bytes] = []
    try:
        for _, value in islice(split_document(document), MAX_RECORDS + 1):
            values.append(value)
    except InvalidRecordError as error:
        error.index = len(values)
        raise
    if len(values) > MAX_RECORDS:
        raise RequestError("TOO_MANY_RECORDS", f"One request may hold at most {MAX_RECORDS:,} records.")
    if not values and b"[" not in document:
        raise InvalidRecordError(
            "INVALID_JSON", "The request body is empty. Send a record, an array or JSON Lines."
        )
    return values


async def validate_records(
    runtime: Runtime, kind: Kind, values: Sequence[bytes], api_key: ApiKey | None
) -> list[ValidatedRecord]:
    """Validate `values`, and return each record with its partition and key.

    Raises `RequestError` if a record is invalid. The error's `index` identifies the first record that fails
    to parse. If all records parse, `index` identifies the first record that names an unknown policy.
    """
    validated, policy_indexes = _parse_records(kind, values, api_key, runtime.partitions)
    if api_key is None:  # an API key can name only its own policy, which exists
        await _check_policies(runtime, policy_indexes)
    return validated


async def _check_policies(runtime: Runtime, policy_indexes: dict[tuple[str, str], int]) -> None:
    """Reject a record that names an unknown policy.

    A payment's first record sets its policy permanently, so a mistyped `policyId` could never be corrected.
    """
    for (owner, policy_id), index in policy_indexes.items():
        _, project_id = split_owner(owner)
        if not await tenants.get_row(runtime.pool, "policies", project_id=project_id, id=policy_id):
            error = InvalidRecordError(
                "UNKNOWN_POLICY",
                f"`policyId` is `{policy_id}`, but project `{project_id}` has no such policy.",
            )
            error.index = index
            raise error


def _parse_records(
    kind: Kind, values: Sequence[bytes], api_key: ApiKey | None, partition_count: int
) -> tuple[list[ValidatedRecord], dict[tuple[str, str], int]]:
    """Return the validated records and `policy_indexes`.

    `policy_indexes` maps (owner, policy id) to the index of the first record that names the policy. The
    policy `default` is omitted.
    """
    policy_indexes: dict[tuple[str, str], int] = {}
    origin = RecordOrigin(0, 0, clock.get_time_ms())
    fallback_partition = _partitioner.choose_partition(len(values), partition_count)
    validated = []
    for index, value in enumerate(values):
        try:
            value = unwrap_record(value)
            if api_key and (scoped_value := kind.apply_api_key_scope(value, api_key)) is not value:
                value = unwrap_record(scoped_value)
            parsed = kind.parse_record(value, origin)
        except RequestError as error:
            error.index = index
            raise
        if parsed.policy and parsed.policy != "default":
            policy_indexes.setdefault((parsed.owner, parsed.policy), index)
        if parsed.stream is not None:
            validated.append(
                ValidatedRecord(get_partition(parsed.stream, partition_count), parsed.stream.encode(), value)
            )
        else:
            validated.append(
                ValidatedRecord(
                    crc32(parsed.id.encode()) % partition_count if parsed.id else fallback_partition,
                    None,
                    value,
                )
            )
    return validated, policy_indexes
