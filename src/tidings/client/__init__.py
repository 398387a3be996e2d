"""The library for producers and receivers: typed records, publishers, and signature verification."""

from tidings.client.errors import PublishError, VerificationError
from tidings.client.http import AsyncClient, Client
from tidings.client.kafka import AsyncKafkaPublisher, KafkaPublisher
from tidings.client.records import AuditRecord, Message, PaymentRecord, Record
from tidings.client.verification import PaymentEvent, verify_payment_event
from tidings.core.errors import InvalidRecordError, TidingsError
from tidings.core.kafka_login import MskIamLogin, OAuthLogin
from tidings.kinds.audit.record import Actor, Resource, Session, Token
from tidings.kinds.payments.record import Parent, Receipts

__all__ = [
    "Actor",
    "AsyncClient",
    "AsyncKafkaPublisher",
    "AuditRecord",
    "Client",
    "InvalidRecordError",
    "KafkaPublisher",
    "Message",
    "MskIamLogin",
    "OAuthLogin",
    "Parent",
    "PaymentEvent",
    "PaymentRecord",
    "PublishError",
    "Receipts",
    "Record",
    "Resource",
    "Session",
    "TidingsError",
    "Token",
    "VerificationError",
    "verify_payment_event",
]
