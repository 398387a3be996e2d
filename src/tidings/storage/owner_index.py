"""An index of the cached configuration's owners, by hash."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tidings.core.config import ApiKey, format_owner
from tidings.core.markers import hash_identifier

_BUCKET_PREFIX_LENGTH = 3  # the number of leading hash characters that select a bucket


class OwnerIndex:
    """Finds owners by the hashes in a marker, without hashing every owner or storing every hash."""

    def __init__(self) -> None:
        self._buckets: dict[str, set[str]] = defaultdict(set)  # owner names, by the prefix of their hash
        self.enterprises: set[str] = set()  # the indexed owner names that start with "enterprise:"
        self.kinds: set[str] = set()  # the kind names of the indexed endpoints

    def add_rows(self, table_name: str, updates: Mapping[Any, Any]) -> None:
        for value in filter(None, updates.values()):
            match table_name:
                case "endpoints":
                    self.kinds.add(value.kind)
                    self._add_owner(value.owner)
                case "organizations":
                    self._add_owner(format_owner("organization", value.id))
                case "projects":
                    self._add_owner(format_owner("project", value.id))
                case "api_keys" if isinstance(value, ApiKey):
                    self._add_owner(format_owner("project", value.project_id))
        if table_name == "pauses":
            for scope in updates:
                self._add_owner(scope)

    def _add_owner(self, owner: str) -> None:
        self._buckets[hash_identifier(owner)[:_BUCKET_PREFIX_LENGTH]].add(owner)
        if owner.startswith("enterprise:"):
            self.enterprises.add(owner)

    def find_owners(self, hashes: Iterable[str]) -> set[str]:
        return {
            owner
            for owner_hash in hashes
            for owner in self._buckets.get(owner_hash[:_BUCKET_PREFIX_LENGTH], ())
            if hash_identifier(owner) == owner_hash
        }
