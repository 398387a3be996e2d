"""Version counters for an endpoint's secret and URL. They reveal when a database restore reverts either."""

from typing import Any

from tidings.core.config import Endpoint


def build_version_columns(endpoint: Endpoint, *, secret_replaced: bool, url_replaced: bool) -> dict[str, Any]:
    """Return the columns to update. A change of `headers`, `auth` or `tls` also counts as `url_replaced`."""
    is_replaced = {"secret": secret_replaced, "url": url_replaced}
    return {
        "secret_version": endpoint.secret_version + secret_replaced,
        "url_version": endpoint.url_version + url_replaced,
        "lost_credentials": [part for part in endpoint.lost_credentials if not is_replaced[part]],
    }


def get_rotation_overlap_ms(endpoint: Endpoint, overlap_ms: int) -> int:
    """Return how long the old secret stays valid after a rotation, which is normally `overlap_ms`.

    Return 0 if a database restore brought back a replaced secret, because it must never sign a request again.
    """
    return 0 if "secret" in endpoint.lost_credentials else overlap_ms
