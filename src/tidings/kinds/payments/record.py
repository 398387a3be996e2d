"""The record that a producer publishes, and its parsed form."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from tidings.core.records import Id, IdOrInteger
from tidings.kinds.payments.event_types import Fact, Network, PublishedType


class Parent(Struct, rename="camel", frozen=True, gc=False):
    """Marks the payment as a transfer of a composed payment. Required in every record of the transfer."""

    payment_id: Annotated[IdOrInteger, Meta(description="The composed payment.")]
    leg: Annotated[int, Meta(ge=1, le=3, description="This transfer's position in the route, from 1.")]
    legs: Annotated[int, Meta(ge=2, le=3, description="The number of transfers in the route.")]
    intermediate_wallet: Annotated[
        IdOrInteger | None, Meta(description="The wallet that holds the funds between transfers.")
    ] = None


class Receipts(Struct, frozen=True, gc=False):
    """The receipts that the tracker has verified."""

    source: bool = False
    settlement: bool = False


class PaymentRecord(Struct, rename="camel", frozen=True, kw_only=True, gc=False):
    """One observation of a payment. It has a `type` or a `fact`, never both."""

    project_id: Annotated[IdOrInteger, Meta(description="The project that owns the payment.")]
    payment_id: Annotated[IdOrInteger, Meta(description="Unique within the project.")]
    id: Annotated[
        IdOrInteger | None,
        Meta(description="The producer's id. A record is dropped if its id is in the payment's last 1,000."),
    ] = None
    policy_id: Annotated[
        IdOrInteger | None,
        Meta(description="Fixed by the payment's first record, where it defaults to `default`."),
    ] = None
    network: Annotated[
        Network | None,
        Meta(description="Fixed by the payment's first record, where it defaults to `mainnet`."),
    ] = None
    type: Annotated[PublishedType | None, Meta(description="The payment's new state.")] = None
    fact: Annotated[
        Fact | None, Meta(description="A mainnet tracker's observation, from which the event is derived.")
    ] = None
    created_at: Annotated[
        str | None,
        Meta(
            description="The time of the observation, in RFC 3339. Defaults to the log append time.",
            extra_json_schema={"format": "date-time"},
        ),
    ] = None
    data: Annotated[
        dict[str, Raw] | None, Meta(description="Members for the event's `data`, copied byte for byte.")
    ] = None
    parent: Parent | None = None
    action_id: Annotated[
        IdOrInteger | None,
        Meta(description="The saved action. Short for `data.actionId`, which it overrides."),
    ] = None
    submission_state: Annotated[
        Id | None, Meta(description="The saved action's state. Overrides `data.submissionState`.")
    ] = None
    approval: Annotated[
        bool | None,
        Meta(description="For `send_uncertain`: true if the transaction was a spending approval."),
    ] = None
    already_minted: Annotated[
        bool | None, Meta(description="With `relay_failed`: another relay had minted the message.")
    ] = None
    receipts: Annotated[
        Receipts | None,
        Meta(description="`settlement_verified` and `refund_verified` require both receipts to be true."),
    ] = None


class Observation(Struct, frozen=True, gc=False):
    """A valid record, with the derived values that the state machine compares."""

    record: PaymentRecord
    created_at: int
    data: dict[str, Raw]
    action: bytes  # the fingerprint of `actionId` for an approval or a saved action, otherwise empty
    authorization: bytes  # the fingerprint of `authorizationId` for a mint renewal, otherwise empty
    is_proven_closure: bool  # the fact `closure_proven`, or a cancellation with `cancellationHash`
