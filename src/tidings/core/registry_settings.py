"""Validates the schema registry's settings."""

import re
from collections.abc import Iterator

# After the scheme: an optional `user:password@`, a host, an optional port and an optional path.
_BASE_URL = re.compile(
    r"https?://([\w.~%!$&'()*+,;=:-]*@)?([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[^\s?#@]*)?", re.ASCII
)


def find_registry_problems(url: str | None, ca_file: str | None) -> Iterator[tuple[str, str]]:
    """Yield (setting name, error message) for each invalid setting. No message contains `url`."""
    if url and not _BASE_URL.fullmatch(url):
        yield "schema_registry_url", "must be an https:// or http:// base URL. Percent-encode its login."
    if ca_file and not (url or "").startswith("https://"):
        yield "schema_registry_ca_file", "needs an https:// URL in TIDINGS_SCHEMA_REGISTRY_URL."
