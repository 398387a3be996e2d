"""Message type names, and the patterns with which an endpoint subscribes to them."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from tidings.core.errors import RequestError
from tidings.core.json_text import sanitize_text
from tidings.core.records import is_id

RESERVED_PREFIX = "tidings."
OPERATIONAL_EVENT_TYPES = {
    transition: f"{RESERVED_PREFIX}endpoint.{transition}"
    for transition in ("failing", "recovered", "disabled")
}
TYPE_NAME_RULE = "1 to 255 bytes of text with no control character and no `*`, such as `invoice.paid`"


def is_valid_type_name(text: str) -> bool:
    return is_id(text) and "*" not in text


def check_patterns(patterns: Collection[str]) -> None:
    """Raise RequestError if `patterns` is empty or contains a pattern that can never match."""
    if not patterns:
        raise RequestError("INVALID_TYPES", "`types` is empty. Omit `types` to subscribe to all event types.")
    for pattern in patterns:
        if not is_id(pattern):
            raise RequestError(
                "INVALID_TYPES",
                f"`{sanitize_text(pattern)}` is not a type or a pattern. Use 1 to 255 bytes of text with no"
                " control character; `*` matches any text.",
            )
        if pattern.startswith(RESERVED_PREFIX) and pattern not in OPERATIONAL_EVENT_TYPES.values():
            raise RequestError(
                "INVALID_TYPES",
                f"`{sanitize_text(pattern)}` matches no type. Use the exact name of an operational event: "
                f"{', '.join(OPERATIONAL_EVENT_TYPES.values())}.",
            )


def matches_type(patterns: Collection[str] | None, name: str) -> bool:
    """Return True if any of `patterns` matches the type `name`. If `patterns` is None, all types match.

    Operational events are opt-in: they match only their exact type name, never a wildcard or None.
    """
    if name.startswith(RESERVED_PREFIX):
        return patterns is not None and name in patterns
    if patterns is None or name in patterns:
        return True
    return any(_matches_wildcard(name, *parts) for parts in _split_wildcards(frozenset(patterns)))


@lru_cache(maxsize=4096)
def _split_wildcards(patterns: frozenset[str]) -> list[tuple[str, list[str], str]]:
    """Return the literal prefix, infixes and suffix of each pattern that contains `*`."""
    literal_lists = (pattern.split("*") for pattern in patterns if "*" in pattern)
    return [(prefix, infixes, suffix) for prefix, *infixes, suffix in literal_lists]


def _matches_wildcard(name: str, prefix: str, infixes: Sequence[str], suffix: str) -> bool:
    """Return True if `name` consists of `prefix`, `infixes` in order and `suffix`, separated by any text.

    The leftmost occurrence of each infix suffices, so there is no backtracking.
    """
    start, end = len(prefix), len(name) - len(suffix)
    if start > end or not name.startswith(prefix) or not name.endswith(suffix):
        return False
    for infix in infixes:
        if (index := name.find(infix, start, end)) < 0:
            return False
        start = index + len(infix)
    return True
