"""An in-memory table of unique keys, for tests of the rules that use them."""

from tests.support.factories import RECORD_ORIGIN, parse_record
from tidings.core.marker_index import Markers
from tidings.core.markers import Marker, hash_identifier
from tidings.core.records import DUPLICATE, ParsedRecord
from tidings.core.unique_keys import UniqueKeyTransaction


class UniqueKeyTable:
    def __init__(self):
        self.values, self.expiry_times, self.markers = {}, {}, Markers()

    def resolve(self, parsed: ParsedRecord, origin):
        transaction = UniqueKeyTransaction(self.markers, self.values.get, {})
        try:
            return parsed.resolve_unique_keys(transaction, parsed, origin)
        finally:
            for name, (value, expires_at) in transaction.inserts.items():
                self.values[name], self.expiry_times[name] = value, expires_at
            self.expiry_times |= transaction.extensions

    def is_duplicate(self, kind, record, origin=RECORD_ORIGIN):
        return self.resolve(parse_record(kind, record, origin), origin) == DUPLICATE

    def add_erasure(self, until, owner=None, subjects=None, actor=None, kind_name=None):
        marker = Marker(
            id=str(len(self.markers)),
            action="erase",
            issued_at=until,
            until=until,
            owners=owner and frozenset([hash_identifier(owner)]),
            subjects=subjects and frozenset(map(hash_identifier, subjects)),
            actor=actor and hash_identifier(actor),
            event_kind=kind_name,
        )
        self.markers.add(marker)
