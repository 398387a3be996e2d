"""Exports schemas to a directory: the OpenAPI document, and one JSON Schema per type in `MODELS`."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from tidings.api import openapi
from tidings.api.role import ROUTES
from tidings.control.endpoints.importer.record import ImportedEndpoint
from tidings.core.events import DeliveryGroup, DeliveryUpdate, Event, RecordOutcome, Reject
from tidings.kinds.audit.ocsf import ApiActivity
from tidings.kinds.audit.record import AuditRecord
from tidings.kinds.messages.record import MessageRecord
from tidings.kinds.messages.reducer import MessageBody
from tidings.kinds.payments.body import PaymentEvent
from tidings.kinds.payments.record import PaymentRecord

DIALECT = "https://json-schema.org/draft/2020-12/schema"

MODELS: dict[str, Any] = {
    # The record value of each topic.
    "topics/payments": PaymentRecord,
    "topics/audit": AuditRecord,
    "topics/messages": MessageRecord,
    "topics/events": list[Event | RecordOutcome],
    "topics/deliveries": list[DeliveryGroup],
    "topics/attempts": list[DeliveryUpdate],
    "topics/rejects": Reject,
    # The bodies of webhook requests.
    "bodies/payments": PaymentEvent,
    "bodies/audit": ApiActivity,
    "bodies/messages": MessageBody,
    "endpoint-import": ImportedEndpoint,
}


def build_documents() -> dict[str, Any]:
    schemas = {name: {"$schema": DIALECT, **msgspec.json.schema(model)} for name, model in MODELS.items()}
    return {
        f"{name}.json": schema
        for name, schema in (schemas | {"openapi": openapi.build_document(ROUTES)}).items()
    }


def write_documents(output_directory: Path) -> None:
    for name, document in build_documents().items():
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    write_documents(Path(sys.argv[1]))
