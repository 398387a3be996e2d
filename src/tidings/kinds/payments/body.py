"""The request body of a payment event."""

from typing import Annotated, Any, Literal, Required, TypedDict, cast

import msgspec
from msgspec import Meta, Struct

from tidings.core.clock import format_rfc3339
from tidings.kinds.payments.event_types import STATUSES, EventType, Network
from tidings.kinds.payments.record import Observation, Parent

BodyType = Literal[EventType, "webhook.test"]

_encode = msgspec.json.Encoder().encode


class PaymentData(TypedDict, total=False):
    """The event's data. It also includes the members of the record's `data`."""

    paymentId: Annotated[str, Meta(description="Present in every event except `webhook.test`.")]
    status: Annotated[str, Meta(description="The payment's status as of this event. Absent from a renewal.")]
    version: Required[Annotated[int, Meta(ge=1, description="Equal to the event's `version`.")]]
    network: Annotated[Any, Meta(description="`testnet` in testnet events with no `cancellationHash`.")]
    actionId: Annotated[Any, Meta(description="The saved action that the event concerns.")]
    submissionState: Annotated[Any, Meta(description="The state of the saved action.")]
    legPaymentId: Annotated[Any, Meta(description="In a parent's event: the id of the originating transfer.")]
    leg: Annotated[Any, Meta(description="In a parent's event: the transfer's position, from 1.")]
    intermediateWallet: Annotated[Any, Meta(description="In a parent's event: the wallet between transfers.")]
    authorizationId: Annotated[Any, Meta(description="In a renewal: the new authorization.")]
    renewedFrom: Annotated[Any, Meta(description="In a renewal: the authorization that it replaces.")]
    cancellationHash: Annotated[Any, Meta(description="In a proof-gated cancellation: the proof.")]


class PaymentEvent(Struct, rename="camel", gc=False):
    """The body of a payment webhook."""

    id: Annotated[str, Meta(description="A UUID, equal to `X-Route-Event-Id` and the same on every attempt.")]
    type: BodyType
    version: Annotated[int, Meta(ge=1, description="The payment's event number: 1, 2, 3, with no gaps.")]
    created_at: Annotated[
        str, Meta(description="The time of the event, in UTC.", extra_json_schema={"format": "date-time"})
    ]
    project_id: Annotated[str, Meta(description="The project that owns the payment.")]
    data: PaymentData


def render_body(
    event_id: str, event_type: BodyType, created_at: int, project_id: str, data: dict[str, Any]
) -> msgspec.Raw:
    body = PaymentEvent(
        event_id, event_type, data["version"], format_rfc3339(created_at), project_id, cast(PaymentData, data)
    )
    return msgspec.Raw(_encode(body))


def build_event_data(
    observation: Observation, network: Network, event_type: EventType, version: int, parent: Parent | None
) -> dict[str, Any]:
    """Merge `observation.data` with the members that the engine sets.

    If `parent` is None, the result is for the payment's event. Otherwise it is for the parent's event.
    """
    payment_id, status = observation.record.payment_id, STATUSES[network][event_type]
    engine_members: dict[str, Any] = {"paymentId": payment_id, "status": status, "version": version}
    if parent:
        engine_members["paymentId"] = parent.payment_id
        engine_members.update(
            legPaymentId=payment_id, leg=parent.leg, intermediateWallet=parent.intermediate_wallet
        )
    if network == "testnet":
        engine_members["network"] = network
    # `engine_members` is unpacked twice, so that its members come first and override `observation.data`.
    data = {**engine_members, **observation.data, **engine_members}
    if status is None:
        del data["status"]
    if network == "testnet" and observation.is_proven_closure:
        del data["network"]
    return data
