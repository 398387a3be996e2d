"""The format version of the records in Tidings' internal topics.

Adding an optional member does not change the version. A release that makes an incompatible change must write
each affected record as a JSON object with a higher `formatVersion`. An older release then stops at that
record instead of skipping it as malformed.
"""

import msgspec

from tidings.core.errors import ConfigurationError

FORMAT_VERSION = 2


class _Versioned(msgspec.Struct, rename="camel"):
    format_version: int


def reject_newer_format(topic: str, value: bytes) -> None:
    """Raise ConfigurationError if `value` has a newer format. Call this before skipping a record."""
    try:
        version = msgspec.json.decode(value, type=_Versioned).format_version
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return
    if version > FORMAT_VERSION:
        raise ConfigurationError(
            f"The `{topic}` topic has a record of format version {version}, and this release of Tidings reads"
            f" only up to version {FORMAT_VERSION}. Run the newer release."
        )
