"""The records of the `configuration` topic: the changes that a database restore must not revert.

The database's `log_config_change` trigger writes the records, so the fields of `row` use the column names.
"""

from collections.abc import Iterable
from typing import Annotated
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

Timestamp = Annotated[int, Meta(ge=0, lt=1 << 53)]
Counter = Annotated[int, Meta(ge=0, lt=1 << 30)]


class EndpointRow(Struct):
    internal_id: UUID
    enabled: bool
    paused: bool
    deleted: bool
    auto_disabled: bool
    generation: Counter
    enabled_at: Timestamp
    disabled_at: Timestamp | None
    start_offsets: Annotated[str, Meta(pattern=r"^\\x([0-9a-f]{16})*\Z")]  # PostgreSQL's text for a `bytea`
    secret_version: Counter
    url_version: Counter


class PauseRow(Struct):
    scope: Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
    deleted: bool


class SourceRow(Struct):
    name: Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
    version: Counter
    deleted: bool


class _Change(Struct, tag_field="table", rename="camel"):
    row_id: UUID  # a hash of the table name and the row's key, computed by the SQL function `hash_row_key`
    changed_at: Timestamp  # by the database's clock; increases with each change of the row


class EndpointChange(_Change, tag="endpoints"):
    row: EndpointRow


class PauseChange(_Change, tag="pauses"):
    row: PauseRow


class SourceChange(_Change, tag="sources"):
    row: SourceRow


class ApiKeyRevocation(_Change, tag="api_keys"):
    pass


class OriginWithdrawal(_Change, tag="origins"):
    pass


class MemberRemoval(_Change, tag="members"):
    """The member was removed or demoted."""


class SessionEnd(_Change, tag="sessions"):
    pass


ConfigChange = (
    EndpointChange
    | PauseChange
    | SourceChange
    | ApiKeyRevocation
    | OriginWithdrawal
    | MemberRemoval
    | SessionEnd
)

decode_config_change = msgspec.json.Decoder[ConfigChange](ConfigChange).decode


def select_latest_changes(changes: Iterable[ConfigChange]) -> list[ConfigChange]:
    """Return the latest change of each row."""
    oldest_first = sorted(changes, key=lambda change: change.changed_at)
    return list({change.row_id: change for change in oldest_first}.values())
