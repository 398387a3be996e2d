"""The per-endpoint options. The API, OpenAPI, the importer and the dashboard are derived from this module.

To add an option: declare it in `EndpointOptions`, read `endpoint.options.<name>` where it takes effect,
and add an `option_field` to the dashboard's endpoint_form.html.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from msgspec import Meta, Struct
from msgspec.structs import FieldInfo, fields

from tidings.core.filters import Filter
from tidings.core.templates import Template

FormatName = Literal["svix", "outpost", "outpost-standard", "cloudevents"]
TEMPLATE_SEPARATOR = "+"  # separates the format name from the template digest in `body_format`
# The top-level fields of a message's default body. A filter can refer only to these fields.
FILTER_ROOT_MEMBERS = "id", "type", "timestamp", "key", "sequence", "data"
MAX_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Option:
    """An option's metadata. In an `EndpointOptions` field, it must be the last argument of `Annotated`."""

    kinds: tuple[str, ...]  # the kinds of endpoint that accept the option
    label: str  # the option's name in the dashboard
    unit: str = ""  # shown after the option's value
    # If set, the API accepts a JSON value of one of these types. `EndpointOptions` stores the value as
    # minified JSON text, because decoding it or storing it as `jsonb` could reformat numbers or reorder keys.
    json_types: tuple[str, ...] = ()


class BatchOptions(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    max_events: Annotated[int, Meta(ge=1, le=1000, description="The most events in one request.")]
    max_wait_ms: Annotated[
        int, Meta(ge=0, le=60_000, description="How long an event may wait for a fuller batch.")
    ]


class EndpointOptions(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, dict=True):
    """An endpoint's optional settings, stored as plaintext JSON and returned by the API.

    An option must not contain a secret. Stored values are validated again on load, so narrowing a limit needs
    a migration.
    """

    rate_limit: (
        Annotated[
            float,
            Meta(ge=0.001, le=1_000_000, description="The maximum number of requests per second."),
            Option(kinds=("messages",), label="Rate limit", unit="per second"),
        ]
        | None
    ) = None
    format: (
        Annotated[
            FormatName,
            Meta(
                description="`cloudevents` sends CloudEvents 1.0. The other formats send only `data`,"
                " with the headers of that sender."
            ),
            Option(kinds=("messages",), label="Request format"),
        ]
        | None
    ) = None
    filter: (
        Annotated[
            str,
            Meta(description="Send only the messages whose body matches. `{}` or null removes the filter."),
            Option(kinds=("messages",), label="Filter", json_types=("object",)),
        ]
        | None
    ) = None
    template: (
        Annotated[
            str,
            Meta(description="The body to send. `{{path}}` stands for a member of the default body."),
            Option(kinds=("messages", "audit"), label="Template", json_types=("object", "array", "string")),
        ]
        | None
    ) = None
    signature: (
        Annotated[
            Literal["ed25519"],
            Meta(description="Sign with Ed25519 instead of HMAC: `v2a`, or `v1a` if `format` is `svix`."),
            Option(kinds=("messages",), label="Signature"),
        ]
        | None
    ) = None
    timeout_seconds: (
        Annotated[
            float,
            Meta(ge=1, le=MAX_TIMEOUT_SECONDS, description="The timeout of one attempt. Default: 15."),
            Option(kinds=("messages",), label="Timeout", unit="s"),
        ]
        | None
    ) = None
    retry_delays: (
        Annotated[
            tuple[Annotated[float, Meta(ge=1)], ...],
            Meta(
                max_length=20,
                description="The delay before each retry, in seconds. The sum must not exceed seven days."
                " An empty array disables retries.",
            ),
            Option(kinds=("messages",), label="Retry delays"),
        ]
        | None
    ) = None
    ordered: Annotated[
        bool,
        Meta(description="Send an event only after the earlier ones of its key or payment have ended."),
        Option(kinds=("messages", "payments"), label="Ordered delivery"),
    ] = False
    batch: (
        Annotated[
            BatchOptions,
            Meta(description="Send a JSON array of events in each request."),
            Option(kinds=("messages", "audit"), label="Batch"),
        ]
        | None
    ) = None

    @cached_property
    def compiled_filter(self) -> Filter:
        """Raises `RequestError` if `filter` is invalid."""
        return Filter(self.filter or "{}", root_members=FILTER_ROOT_MEMBERS)

    @cached_property
    def compiled_template(self) -> Template | None:
        """Raises `RequestError` if `template` is invalid."""
        return None if self.template is None else Template(self.template)

    @cached_property
    def body_format(self) -> str | None:
        """`format` plus a digest of `template`. Each attempt stores this, so its body can be re-rendered."""
        if self.template is None:
            return self.format
        digest = hashlib.sha256(self.template.encode()).hexdigest()[:16]
        return f"{self.format or ''}{TEMPLATE_SEPARATOR}{digest}"


class OptionField(NamedTuple):
    """One field of `EndpointOptions`, with its annotations unpacked."""

    name: str
    wire_name: str  # the name in the API, the import file and the `options` column
    annotation: Any  # the full type, including constraints and `| None`
    value_type: Any  # the bare type, such as `float`
    default: Any
    kinds: tuple[str, ...]
    label: str
    unit: str
    json_types: tuple[str, ...]

    @property
    def is_numeric(self) -> bool:
        return self.value_type in (int, float)

    @property
    def members(self) -> tuple[FieldInfo, ...]:
        """The fields of an option whose value is a Struct. Any other option has none."""
        is_struct = isinstance(self.value_type, type) and issubclass(self.value_type, Struct)
        return fields(self.value_type) if is_struct else ()


def _describe_field(field: FieldInfo) -> OptionField:
    annotated = get_args(field.type)[0] if get_origin(field.type) is Union else field.type
    value_type, *_, option = get_args(annotated)
    return OptionField(field.name, field.encode_name, field.type, value_type, field.default, **vars(option))


OPTION_FIELDS = {field.name: _describe_field(field) for field in fields(EndpointOptions)}


def list_options(kind: str) -> list[OptionField]:
    """Return the options that endpoints of `kind` accept, in declaration order."""
    return [option for option in OPTION_FIELDS.values() if kind in option.kinds]
