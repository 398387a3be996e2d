"""Builds a distinct display label for each of an owner's endpoints."""

from collections import Counter
from collections.abc import Collection, Container
from typing import NamedTuple

from tidings.core.config import Endpoint

MIN_ID_SUFFIX_LENGTH = 6


class EndpointLabel(NamedTuple):
    name: str
    qualifier: str = ""  # marks a deleted endpoint, and distinguishes endpoints with the same `name`

    def __str__(self) -> str:
        return f"{self.name} ({self.qualifier})" if self.qualifier else self.name


def build_labels(
    endpoints: Collection[Endpoint], live_internal_ids: Container[str]
) -> dict[str, EndpointLabel]:
    """Return a distinct label for each of `endpoints`, by id. An unnamed endpoint is named by its host."""
    keys = {
        endpoint.id: (
            " ".join((endpoint.name or "").split()) or endpoint.origin.partition("//")[2],
            endpoint.internal_id not in live_internal_ids,
        )
        for endpoint in endpoints
    }
    key_counts, length = Counter(keys.values()), MIN_ID_SUFFIX_LENGTH
    while len({id_[-length:] for id_ in keys}) < len(keys):
        length += 1
    labels = {}
    for id_, (name, is_deleted) in keys.items():
        id_suffix = ("…" if len(id_) > length else "") + id_[-length:]
        qualifiers = [id_suffix] * (key_counts[name, is_deleted] > 1) + ["deleted"] * is_deleted
        labels[id_] = EndpointLabel(name, ", ".join(qualifiers))
    return labels
