"""Feeds records to the payments parser and reducer, storing stream states and unique keys as the sequencer
does."""

import json

from tests.support.factories import decode_body
from tests.support.unique_key_table import UniqueKeyTable
from tidings.core.config import Config
from tidings.core.errors import InvalidRecordError
from tidings.core.records import RecordOrigin, ReduceResult
from tidings.kinds.payments.kind import PAYMENTS

NOW = 1_800_000_000_000  # 2027-01-15T08:00:00Z
ORIGIN = RecordOrigin(partition=0, offset=0, log_append_time=NOW)
BOTH_RECEIPTS = {"source": True, "settlement": True}


def build_record(step="created", **members):
    """`step` is an event type without its `payment.` prefix, or `!` followed by a fact."""
    type_or_fact = {"fact": step[1:]} if step.startswith("!") else {"type": f"payment.{step}"}
    return json.dumps({"projectId": "prj", "paymentId": "pay", **type_or_fact, **members}).encode()


def build_transfer_members(leg, legs=2):
    parent = {"paymentId": "parent", "leg": leg, "legs": legs, "intermediateWallet": "0xabc"}
    return {"paymentId": f"leg{leg}", "parent": parent}


class PaymentProducer:
    def __init__(self):
        self.states = {}
        self.unique_keys = UniqueKeyTable()
        self.events = []
        self.offset = 0

    def publish(self, value, log_append_time=NOW):
        origin = RecordOrigin(partition=0, offset=self.offset, log_append_time=log_append_time)
        self.offset += 1
        try:
            parsed = self.unique_keys.resolve(PAYMENTS.parse_record(value, origin), origin)
            stream = parsed.owner, parsed.stream
            result = PAYMENTS.reduce_record(self.states.get(stream), parsed, origin, Config())
            if parsed.unique_keys_deferred:
                self.unique_keys.resolve(parsed, origin)
        except InvalidRecordError as error:
            return ReduceResult(outcome="rejected", reason=error.code)
        if result.state:
            self.states[stream] = result.state
        self.events += result.events
        return result

    def send(self, step, **members):
        return self.publish(build_record(step, **members))

    def send_all(self, steps, **members):
        for step in steps.split():
            self.send(step, **members)
        return self

    def get_bodies(self, payment_id="pay"):
        return [decode_body(event) for event in self.events if event.subject == payment_id]

    def get_event_names(self, payment_id="pay"):
        return " ".join(body["type"].removeprefix("payment.") for body in self.get_bodies(payment_id))

    def get_last_data(self, payment_id="pay"):
        return self.get_bodies(payment_id)[-1]["data"]


def get_outcome(result):
    """Return the outcome and reason of a `result` that has no events."""
    assert not result.events
    return result.outcome, result.reason
