"""The body of the API's error responses, and the codes that it can contain."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# The OpenAPI document publishes this list. A test compares it with the codes in the source.
ErrorCode = Literal[
    "BODY_TOO_LARGE",
    "CANCELLATION_ENDED",
    "CREDENTIALS_REQUIRED",
    "CURSOR_EXPIRED",
    "DELIVERY_EXPIRED",
    "DELIVERY_NOT_PENDING",
    "DELIVERY_NOT_RETRYABLE",
    "EVENTS_NOT_AVAILABLE",
    "EVENT_TYPE_LIMIT",
    "FORBIDDEN",
    "HEADERS_REQUIRED",
    "IDEMPOTENCY_KEY_REUSED",
    "IDEMPOTENCY_REQUIRED",
    "INTERNAL",
    "INVALID_AUTH",
    "INVALID_CURSOR",
    "INVALID_EVENTS",
    "INVALID_HEADER",
    "INVALID_IMPORT",
    "INVALID_JSON",
    "INVALID_RECORD",
    "INVALID_REQUEST",
    "INVALID_SCHEMA",
    "INVALID_SECRET",
    "INVALID_TLS",
    "INVALID_TYPES",
    "INVALID_URL",
    "LINK_USED",
    "METHOD_NOT_ALLOWED",
    "NETWORK_MISMATCH",
    "NOT_FOUND",
    "NOT_ON_NETWORK",
    "NO_EXAMPLE",
    "OPERATOR_ONLY",
    "PARENT_MISMATCH",
    "PLAN_REQUIRED",
    "POLICY_MISMATCH",
    "PREVIEW_EXPIRED",
    "PROJECT_REQUIRED",
    "RATE_LIMITED",
    "READ_ONLY",
    "REBUILD_DISPLACED",
    "RECENT_SIGN_IN_REQUIRED",
    "RECORD_TOO_DEEP",
    "RECORD_TOO_LARGE",
    "REPLAY_RUNNING",
    "REQUEST_TIMEOUT",
    "RESERVED_TYPE",
    "ROLE_REQUIRED",
    "SCOPE_REQUIRED",
    "SECRET_ALREADY_ISSUED",
    "SOURCE_CONFLICT",
    "TOO_MANY_RECORDS",
    "TOO_MANY_SECRETS",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
    "UNKNOWN_EVENT_TYPE",
    "UNKNOWN_POLICY",
    "VERSION_CONFLICT",
    "WEBHOOK_LIMIT",
    "WEBHOOK_NOT_ACTIVE",
]


class ErrorDetail(Struct, omit_defaults=True):
    code: str  # not ErrorCode, so that a client can decode the codes of a newer engine
    message: Annotated[str, Meta(description="The cause, for people. It may change in any release.")]
    index: Annotated[int | None, Meta(description="The index of the invalid record, from 0.")] = None


class ErrorResponse(Struct):
    error: ErrorDetail
