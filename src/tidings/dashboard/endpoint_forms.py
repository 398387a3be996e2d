"""Converts the dashboard's endpoint forms to calls of the endpoint service."""

from typing import Any, ClassVar

from tidings.control.catalogue import service as event_type_catalogue
from tidings.control.endpoints.audit import AUDIT_RULES
from tidings.control.endpoints.messages import MESSAGE_RULES
from tidings.control.endpoints.payments import PAYMENT_RULES
from tidings.control.endpoints.rules import EndpointRules
from tidings.control.endpoints.service import EndpointService, EndpointView
from tidings.control.history.search import list_scope_endpoints
from tidings.core.config import split_owner
from tidings.core.endpoint_options import OPTION_FIELDS, OptionField, list_options
from tidings.core.errors import NotFoundError, RequestError
from tidings.dashboard import credential_forms, forms
from tidings.dashboard.context import RequestContext, build_section_path, quote_segment
from tidings.dashboard.labels import EndpointLabel, build_labels
from tidings.kinds.audit import catalogue


class Section:
    """A dashboard section: the pages for one owner's endpoints of one kind. Created per request."""

    rules: ClassVar[EndpointRules[Any, Any]]
    kind: ClassVar[str]
    noun: ClassVar[str] = "webhook"

    def __init__(self, context: RequestContext, owner: str) -> None:
        self.context = context
        self.caller = context.caller
        self.owner_type, owner_id = split_owner(owner)
        # `EndpointService` expects no type prefix on a project's id. Other owners keep their prefix.
        self.owner_id = owner_id if self.owner_type == "project" else owner
        self.scope = self.rules.build_scope(owner)
        self.service = EndpointService(self.rules, self.caller, self.owner_id)
        self.path = build_section_path(owner, self.kind)
        self.options = {option.name: option for option in list_options(self.kind)}
        self.labels: dict[str, EndpointLabel] = {}  # by endpoint id; see `load_labels`
        self.plan_error: RequestError | None = None  # set if the billing plan excludes this kind
        self.limit_error: RequestError | None = None  # set if the owner has reached its endpoint limit

    async def check_restrictions(self) -> None:
        """Set `plan_error` and `limit_error`, so that a page can show them before a form is filled in."""
        config, owner = await self.caller.get_config(), self.scope.owner
        try:
            self.rules.check_billing_plan(owner, config)
        except RequestError as error:
            self.plan_error = error
        try:
            self.rules.check_endpoint_count(len([*config.get_owner_endpoints(self.kind, owner)]))
        except RequestError as error:
            self.limit_error = error

    async def load_labels(self) -> None:
        """Set `labels`. This runs just before rendering, so that every endpoint on the page has a label."""
        endpoints = await list_scope_endpoints(self.caller, self.scope)
        self.labels = build_labels(endpoints, (await self.caller.get_config()).endpoints)

    def get_endpoint_path(self, endpoint_id: str) -> str:
        return f"{self.path}/endpoints/{quote_segment(endpoint_id)}"

    def format_option(self, endpoint: EndpointView, name: str) -> str:
        return forms.format_option(OPTION_FIELDS[name], getattr(endpoint, name))

    async def get_endpoint(self, endpoint_id: str) -> EndpointView:
        endpoint: EndpointView = await self.service.get_endpoint(endpoint_id)
        return endpoint

    async def list_available_event_types(self) -> dict[str, str]:
        """Return the event types that the form offers as checkboxes, each with its description, if any."""
        return {}

    def read_event_types(self) -> list[str] | None:
        """Return the event types and patterns that the submitted form selects, or None for every type."""
        return None

    async def create_endpoint(self) -> EndpointView:
        """Create an endpoint from the submitted form, and return the endpoint with its `secret`."""
        values = self._read_fields() | self._read_options() | self._read_credentials(None)
        request = forms.parse_fields(self.rules.create_model, values)
        endpoint: EndpointView = await self.service.create_endpoint(request)
        return endpoint

    async def edit_endpoint(self, endpoint_id: str) -> EndpointView:
        """Save the submitted form. The returned endpoint has a `secret` only if the edit issued one."""
        saved = await self.get_endpoint(endpoint_id)
        values = await self._read_edited_fields(saved) | self._read_options() | self._read_credentials(saved)
        values["version"] = self.context.get_field("version") or None  # the version when the form was opened
        request = forms.parse_fields(self.rules.edit_model, values)
        endpoint: EndpointView = await self.service.edit_endpoint(endpoint_id, request)
        return endpoint

    async def set_enabled(self, endpoint_id: str, *, enabled: bool) -> None:
        request = forms.parse_fields(
            self.rules.edit_model, {"enabled": enabled} | self._read_required_version()
        )
        await self.service.edit_endpoint(endpoint_id, request)

    async def rotate_secret(self, endpoint_id: str) -> EndpointView:
        """Rotate the secret, and return the endpoint with its new `secret`."""
        request = forms.parse_fields(self.rules.rotate_model, self._read_rotation_fields())
        endpoint: EndpointView = await self.service.rotate_secret(endpoint_id, request)
        return endpoint

    # Each `_read_*` method returns form values as request members, keyed by JSON member name.

    def _read_options(self) -> dict[str, Any]:
        return {option.wire_name: self._read_option(option) for option in self.options.values()}

    def _read_option(self, option: OptionField) -> object:
        """Read `option`. Each member of a Struct has its own form field, named `option.member`."""
        get_field = self.context.get_field
        if not option.members:
            return forms.parse_option(option, get_field(option.name))
        texts = {member.encode_name: get_field(f"{option.name}.{member.name}") for member in option.members}
        return {name: text for name, text in texts.items() if text} or option.default

    def _read_fields(self) -> dict[str, Any]:
        return {
            "url": self.context.get_field("url"),
            "description": self.context.get_field("description") or None,
        }

    def _read_credentials(self, saved: EndpointView | None) -> dict[str, Any]:
        values = credential_forms.read_auth(self.context.form, saved.auth if saved else None)
        values |= credential_forms.read_tls(self.context.form, saved.tls if saved else None)
        # The form never shows saved header values. An empty `headers` field therefore keeps the saved
        # headers, unless `remove_headers` is set.
        if self.context.get_field("headers") or self.context.get_field("remove_headers"):
            values["headers"] = forms.parse_headers(self.context.get_field("headers"))
        return values

    async def _read_edited_fields(self, saved: Any) -> dict[str, Any]:
        return self._read_fields()

    def _read_required_version(self) -> dict[str, Any]:
        return {}

    def _read_rotation_fields(self) -> dict[str, Any]:
        return self._read_required_version()


class PaymentSection(Section):
    rules = PAYMENT_RULES
    kind = PAYMENT_RULES.kind.name

    def _read_fields(self) -> dict[str, Any]:
        return {"name": self.context.get_field("name"), "url": self.context.get_field("url")}

    async def _read_edited_fields(self, saved: Any) -> dict[str, Any]:
        values = self._read_fields()
        if values["name"] == (saved.name or "").strip():
            del values["name"]  # an imported name may be null, or longer than a new name can be
        return values

    def _read_required_version(self) -> dict[str, Any]:
        return {"version": self.context.get_field("version")}


class AuditSection(Section):
    rules = AUDIT_RULES
    kind = AUDIT_RULES.kind.name

    async def list_available_event_types(self) -> dict[str, str]:
        config = await self.caller.get_config()
        return dict.fromkeys(catalogue.list_available_operations(self.scope.owner, config), "")

    def read_event_types(self) -> list[str] | None:
        return None if self.context.get_field("choice") == "all" else self.context.form.getall("events", [])

    def _read_fields(self) -> dict[str, Any]:
        events = self.read_event_types()
        return super()._read_fields() | {"events": "all" if events is None else events}


class MessageSection(Section):
    rules = MESSAGE_RULES
    kind = MESSAGE_RULES.kind.name
    noun = "endpoint"

    async def list_available_event_types(self) -> dict[str, str]:
        summaries = await event_type_catalogue.list_summaries(self.caller)
        return {summary.name: summary.description for summary in summaries}

    def read_event_types(self) -> list[str] | None:
        return self._add_selected_types(forms.parse_names(self.context.get_field("types")))

    def _read_fields(self) -> dict[str, Any]:
        return super()._read_fields() | {"types": self.read_event_types()}

    async def _read_edited_fields(self, saved: Any) -> dict[str, Any]:
        values, available_names = self._read_fields(), set(await self.list_available_event_types())
        other_names = [name for name in saved.types or () if name not in available_names]
        # If the text field is unchanged, skip parsing, which would split a type that contains a comma.
        if self.context.get_field("types") == ", ".join(other_names).strip():
            values["types"] = self._add_selected_types(other_names)
        if sorted(values["types"] or ()) == (saved.types or []):
            del values["types"]  # an imported endpoint can have more types than an edit request allows
        return values

    def _add_selected_types(self, names: list[str]) -> list[str] | None:
        return [*self.context.form.getall("events", []), *names] or None

    def _read_rotation_fields(self) -> dict[str, Any]:
        return {"overlapSeconds": self.context.get_field("overlap")}


_SECTION_CLASSES = {
    section_class.kind: section_class for section_class in (PaymentSection, AuditSection, MessageSection)
}


def require_message_section(section: Section) -> MessageSection:
    if not isinstance(section, MessageSection):
        raise NotFoundError("page")
    return section


async def authorize_section(context: RequestContext, owner: str, kind: str) -> Section:
    """Check the caller's access to `owner`, set `context.owner`, and return the section for `kind`.

    Raises NotFoundError if `kind` is unknown or does not apply to the type of `owner`.
    Memberships and roles are not cached, so a change of access applies immediately.
    """
    section_class = _SECTION_CLASSES.get(kind)
    if section_class is None or split_owner(owner)[0] not in section_class.rules.owner_types:
        raise NotFoundError("page")
    await context.caller.require_owner(owner, "webhooks:read", kind=kind)
    section = section_class(context, owner)
    context.owner, context.before_render = owner, section.load_labels
    await section.check_restrictions()
    return section
