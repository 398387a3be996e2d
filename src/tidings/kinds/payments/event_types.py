"""The payment event types, their statuses on each network, and the facts that imply them."""

from typing import Final, Literal

from tidings.core.errors import InvalidRecordError

NAME: Final = "payments"

Network = Literal["mainnet", "testnet"]

PublishedType = Literal[
    "payment.created",
    "payment.preparing",
    "payment.awaiting_action",
    "payment.approval_confirmed",
    "payment.submitted",
    "payment.source_pending",
    "payment.source_confirmed",
    "payment.attesting",
    "payment.awaiting_destination",
    "payment.destination_pending",
    "payment.mint_renewed",
    "payment.requires_attention",
    "payment.destination_failed",
    "payment.completed",
    "payment.refunded",
    "payment.failed",
    "payment.source_reverted",
    "payment.cancelled",
]
DerivedType = Literal[
    "payment.intermediate_received",
    "payment.second_leg_submitted",
    "payment.second_intermediate_received",
    "payment.third_leg_submitted",
]
EventType = Literal[PublishedType, DerivedType]

Fact = Literal[
    "action_saved",
    "signature_saved",
    "wallet_handoff",
    "broadcast_acknowledged",
    "funding_broadcast_verified",
    "source_hash_registered",
    "envelope_adopted",
    "send_uncertain",
    "wallet_sequence_used",
    "wallet_change_detected",
    "destination_failed",
    "relay_failed",
    "relay_expired",
    "relay_submission_unknown",
    "remint_submitted",
    "tracking_outage",
    "tracking_error",
    "closure_proven",
    "settlement_verified",
    "refund_verified",
]

AWAITING_ACTION: Final = "payment.awaiting_action"
SUBMITTED: Final = "payment.submitted"
SOURCE_CONFIRMED: Final = "payment.source_confirmed"
MINT_RENEWED: Final = "payment.mint_renewed"
REQUIRES_ATTENTION: Final = "payment.requires_attention"
COMPLETED: Final = "payment.completed"
REFUNDED: Final = "payment.refunded"
FAILED: Final = "payment.failed"
CANCELLED: Final = "payment.cancelled"

# The status of each event type, by network. A type that is not listed for a network is invalid on it.
STATUSES: Final[dict[Network, dict[EventType, str | None]]] = {
    "mainnet": {
        "payment.created": "DRAFT",
        "payment.preparing": "PREPARING",
        "payment.awaiting_action": "AWAITING_ACTION",
        "payment.submitted": "SUBMITTED",
        "payment.source_confirmed": "SOURCE_CONFIRMED",
        "payment.intermediate_received": "INTERMEDIATE_RECEIVED",
        "payment.second_leg_submitted": "SECOND_LEG_SUBMITTED",
        "payment.second_intermediate_received": "SECOND_INTERMEDIATE_RECEIVED",
        "payment.third_leg_submitted": "THIRD_LEG_SUBMITTED",
        "payment.requires_attention": "REQUIRES_ATTENTION",
        "payment.completed": "COMPLETED",
        "payment.refunded": "REFUNDED",
        "payment.failed": "FAILED",
        "payment.cancelled": "CANCELLED",
    },
    "testnet": {
        "payment.created": "draft",
        "payment.awaiting_action": "awaiting_action",
        "payment.approval_confirmed": "approval_confirmed",
        "payment.source_pending": "source_pending",
        "payment.attesting": "attesting",
        "payment.awaiting_destination": "awaiting_destination",
        "payment.destination_pending": "destination_pending",
        "payment.mint_renewed": None,
        "payment.destination_failed": "destination_failed",
        "payment.completed": "completed",
        "payment.source_reverted": "source_reverted",
        "payment.cancelled": "cancelled",
    },
}

# The event type that each fact implies, before the record's flags and the payment's state are considered.
FACT_EVENT_TYPES: Final[dict[Fact, EventType | None]] = {
    "action_saved": None,
    "signature_saved": None,
    "wallet_handoff": None,
    "tracking_outage": None,
    "broadcast_acknowledged": SUBMITTED,
    "funding_broadcast_verified": SUBMITTED,
    "source_hash_registered": SUBMITTED,
    "envelope_adopted": SUBMITTED,
    "send_uncertain": REQUIRES_ATTENTION,
    "wallet_sequence_used": REQUIRES_ATTENTION,
    "wallet_change_detected": REQUIRES_ATTENTION,
    "destination_failed": REQUIRES_ATTENTION,
    "relay_failed": REQUIRES_ATTENTION,
    "relay_expired": REQUIRES_ATTENTION,
    "relay_submission_unknown": REQUIRES_ATTENTION,
    "tracking_error": REQUIRES_ATTENTION,
    "remint_submitted": SOURCE_CONFIRMED,
    "closure_proven": CANCELLED,
    "settlement_verified": COMPLETED,
    "refund_verified": REFUNDED,
}


def check_network(network: Network, event_type: EventType | None, fact: Fact | None) -> None:
    if fact and network != "mainnet":
        raise InvalidRecordError(
            "NOT_ON_NETWORK", f"Facts such as `{fact}` are for mainnet; send a {network} `type`."
        )
    if event_type and event_type not in STATUSES[network]:
        raise InvalidRecordError("NOT_ON_NETWORK", f"A {network} payment has no `{event_type}` event.")
