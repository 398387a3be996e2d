"""The interface through which the engine handles each kind: payments, audit and messages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tidings.core.config import ApiKey, Config, Endpoint
from tidings.core.endpoint_health import DisableRule, Health, HealthTransition
from tidings.core.endpoint_options import EndpointOptions
from tidings.core.events import Event
from tidings.core.records import ParsedRecord, RecordOrigin, ReduceResult
from tidings.core.signing import Signer

# A record for the engine to publish: the name of an input topic, and the record's JSON.
Publication = tuple[str, bytes]


def get_signing_id(endpoint: Endpoint) -> str:
    """Return the endpoint id that a `v2a` signature covers.

    Standard Webhooks forbids a `.` in this id, so `internal_id` is used if `endpoint.id` contains one.
    """
    return endpoint.internal_id if "." in endpoint.id else endpoint.id


@dataclass(frozen=True)
class Format:
    """A request format that an endpoint may select instead of its kind's default."""

    render_data: Callable[[Event], bytes]  # not called if the endpoint has a template
    build_headers: Callable[[Sequence[str], Event, int, bytes, str], dict[str, str]]
    """Takes the secrets (newest first), the event, the Unix timestamp, the body and the signing id."""
    wrap_data: Callable[[Event, bytes], bytes] | None = None
    """Put the rendered data in an envelope that has the event's id. If None, the data is the whole body."""
    content_type: str | None = None  # None means `application/json`
    batch_content_type: str | None = None


@dataclass(frozen=True, kw_only=True)
class Kind:
    """The parsing, routing, signing and retry rules of one kind of event."""

    name: str  # also the name of the kind's input topic

    # Sequencing converts a record to events. These functions raise InvalidRecordError for an invalid record.
    parse_record: Callable[[bytes, RecordOrigin], ParsedRecord[Any]]
    """Parse an unwrapped record, and apply the validation that needs no stream state."""
    reduce_record: Callable[[bytes | None, ParsedRecord[Any], RecordOrigin, Config], ReduceResult]
    """Apply a record to its stream state. Ids and versions must not depend on the configuration."""
    apply_api_key_scope: Callable[[bytes, ApiKey], bytes]
    """Return the record, with missing scope members such as `projectId` copied from the publisher's API key.
    Raise ForbiddenError if the record is outside the key's scope."""
    build_test_event: Callable[[Endpoint, Config, int], Event]
    """Build a test event for the endpoint, with the given timestamp."""
    # If True, a source can derive a record's id from its position in the source topic. If False, the source
    # must take the id from the record's content.
    allows_position_ids: bool = True

    # Fan-out converts an event to deliveries. A skip reason is a short code that is stored with the delivery.
    find_candidate_endpoints: Callable[[Event, Config], Iterable[Endpoint]]
    """Return the endpoints in the event's scope, including disabled ones."""
    get_timing_skip_reason: Callable[[Event, Endpoint], str | None]
    """Return a skip reason if the endpoint was inactive at the event's time. Not called for replays."""
    get_filter_skip_reason: Callable[[Event, Endpoint, Config], str | None] = lambda *_: None
    """Return a skip reason if the configuration excludes the event from the endpoint. Also called for
    replays, and before each request."""
    has_policies: bool = False  # if True, an API key sees only the endpoints of its own policy
    requires_origin_approval: bool = False  # if True, the operator must approve an endpoint's origin
    allows_any_port: bool = False  # if False, an endpoint's URL must use port 443

    # Sending makes one or more attempts for each delivery.
    sign_request: Signer
    id_path: tuple[str, ...] = ("id",)  # the path of the event's id in the default body
    formats: Mapping[str, Format] = field(default_factory=dict)
    timeout_seconds: float
    retry_delays: Sequence[float]  # in seconds
    is_retryable_status: Callable[[int], bool] = lambda status: True
    retries_test_events: bool = True
    retries_private_addresses: bool = True
    honours_retry_after: Callable[[int], bool] = lambda status: False
    has_fixed_schedule: bool = True
    """If False, two rules apply. When an endpoint recovers, its scheduled retries are sent early. When an
    endpoint responds with 429, `Retry-After` delays all deliveries to that endpoint."""
    stores_response_bodies: bool = False  # if True, a failed attempt records the start of the response body
    ttl_ms: int
    get_ttl_start: Callable[[Event], int] = lambda event: event.log_append_time
    """Return the timestamp from which `ttl_ms` is counted."""
    disable_rule: DisableRule = field(default_factory=DisableRule)
    build_health_events: Callable[[HealthTransition, Endpoint, Health, Config], Iterable[Publication]] = (
        lambda *_: ()
    )
    """Return the records to publish for an endpoint's health transition."""

    def get_expiry_time(self, event: Event) -> int:
        return self.get_ttl_start(event) + self.ttl_ms

    def get_timeout_seconds(self, endpoint: Endpoint) -> float:
        """Return the maximum duration of one attempt, including any request for an OAuth token."""
        return endpoint.options.timeout_seconds or self.timeout_seconds

    def render_body(self, event: Event, options: EndpointOptions) -> bytes:
        """Return the request body of `event` for an endpoint with `options`. Raises `OutputLimitError`."""
        if options.format is None:
            template = options.template and options.compiled_template
            return template.render(event.body) if template else bytes(event.body)
        request_format, template = self.formats[options.format], options.compiled_template
        data = template.render(event.body) if template else request_format.render_data(event)
        return request_format.wrap_data(event, data) if request_format.wrap_data else data

    def keeps_event_id(self, options: EndpointOptions) -> bool:
        """Return True if the result of `render_body` contains the event's id."""
        if options.format and self.formats[options.format].wrap_data:
            return True
        if template := options.compiled_template:
            return template.includes_member(self.id_path)
        return options.format is None

    def build_headers(
        self, event: Event, endpoint: Endpoint, secrets: Sequence[str], timestamp: int, body: bytes
    ) -> dict[str, str]:
        signing_id = get_signing_id(endpoint)
        if format_name := endpoint.options.format:
            request_format = self.formats[format_name]
            headers = request_format.build_headers(secrets, event, timestamp, body, signing_id)
            if request_format.content_type:
                headers["Content-Type"] = request_format.content_type
            return headers
        return self.sign_request(secrets, event.webhook_id or event.id, timestamp, body, signing_id)

    def is_approved(self, endpoint: Endpoint, config: Config) -> bool:
        return not self.requires_origin_approval or endpoint.origin in config.origins
