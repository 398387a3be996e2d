"""The stream state of a payment, including its transfers if it has any.

An erasure does not delete the state. The state therefore stores every producer-supplied string, except the
policy id, as a fingerprint.

Fields are serialized by position, so never reorder them. Add a new field last, with a default.
"""

from collections.abc import Collection
from hashlib import blake2b

import msgspec
from msgspec import Struct, field

from tidings.kinds.payments.event_types import EventType, Network

MAX_RECENT_IDS = 1000
_FINGERPRINT_BYTES = 8


def compute_fingerprint(text: str) -> bytes:
    return blake2b(text.encode(), digest_size=_FINGERPRINT_BYTES).digest()


type Position = tuple[int, int]  # a record's log append time and offset


class Reversion(Struct, array_like=True, frozen=True, gc=False):
    """The range of a payment's events and records that a retraction has undone. All bounds are inclusive."""

    first_version: int
    last_version: int
    start: Position
    end: Position


class Payment(Struct, array_like=True, gc=False):
    version: int = 0
    type: EventType | None = None  # the type of the latest event
    is_ended: bool = False  # True if all further events are suppressed
    is_closed: bool = False  # cancelled with proof
    uncertain_approval: bytes | None = None  # `Observation.action` of the approval with an uncertain send
    has_tracking_error: bool = False  # a `tracking_error` fact is unresolved
    authorization: bytes = b""  # fingerprint of the latest renewal's authorization
    recent_ids: bytes = b""  # concatenated fingerprints of the latest record ids, oldest first
    erased_until: int = 0  # `until` of the last erasure that reset this state
    reversions: tuple[Reversion, ...] = ()
    is_sealed: bool = False  # True if all events are retracted; suppresses records until the next key release
    last_release_number: int = 0  # the `number` of the last key release before this state was created, or 0

    @property
    def has_events(self) -> bool:
        """True if the payment has an event that has been neither reverted nor erased."""
        if not self.reversions:
            return self.type is not None
        return self.reversions[-1].first_version > 1 or self.reversions[-1].last_version < self.version

    def add_record_id(self, record_id: str) -> bool:
        """Add `record_id` to the recent ids. Return False if it is a duplicate."""
        id_fingerprint = compute_fingerprint(record_id)
        # A match that straddles two fingerprints is as unlikely as a collision: under 1 in 10^15.
        if id_fingerprint in self.recent_ids:
            return False
        self.recent_ids = self.recent_ids[(1 - MAX_RECENT_IDS) * _FINGERPRINT_BYTES :] + id_fingerprint
        return True

    def remove_record_ids(self, fingerprints: Collection[bytes]) -> None:
        removed, recent_ids = set(fingerprints), self.recent_ids
        self.recent_ids = b"".join(
            fingerprint
            for start in range(0, len(recent_ids), _FINGERPRINT_BYTES)
            if (fingerprint := recent_ids[start : start + _FINGERPRINT_BYTES]) not in removed
        )


class Transfer(Struct, array_like=True, gc=False):
    id: bytes  # fingerprint of the transfer's payment id
    payment: Payment = field(default_factory=Payment)
    milestone: EventType | None = None  # the last parent event type that this transfer mapped to


class PaymentState(Struct, array_like=True, gc=False):
    policy: str
    network: Network
    payment: Payment = field(default_factory=Payment)
    transfers: list[Transfer | None] = []  # indexed by leg - 1; empty for a direct payment
    # The last version of each erased or unsealed transfer, by `Transfer.id`. If the transfer is added again,
    # it continues from that version.
    erased_versions: dict[bytes, int] = {}
    sealed_transfers: dict[bytes, Payment] = {}  # transfers with no event left, by `Transfer.id`

    def get_payments(self, root_id: str) -> dict[bytes, Payment]:
        """Return the root payment and the transfers of the route, by the fingerprint of their ids."""
        transfers = {transfer.id: transfer.payment for transfer in self.transfers if transfer}
        return {compute_fingerprint(root_id): self.payment} | transfers

    def get_all_transfers(self) -> dict[bytes, Payment]:
        """Return the sealed transfers and the transfers of the route, by the fingerprint of their ids."""
        return self.sealed_transfers | {t.id: t.payment for t in self.transfers if t}


decode_state = msgspec.msgpack.Decoder(PaymentState).decode
