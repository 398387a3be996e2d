"""Computes the endpoints and audit entries that an import would add. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import UNSET, Meta

from tidings.control.auditing import get_audit_log_owner
from tidings.control.endpoints import factory
from tidings.control.endpoints.credentials import CREDENTIAL_MEMBERS, apply_credential_members
from tidings.control.endpoints.importer.record import (
    RULES_BY_KIND,
    ImportedEndpoint,
    build_import_error,
    check_kind_specific_fields,
    decode_record,
    get_options,
    get_owner,
    get_type_selection,
)
from tidings.control.models import Response
from tidings.core.config import Config, Endpoint, split_owner
from tidings.core.errors import RequestError
from tidings.core.json_text import sanitize_text
from tidings.core.kind import Publication
from tidings.core.signing import Credentials
from tidings.kinds.audit.entries import build_audit_entry
from tidings.kinds.audit.record import Actor, Resource
from tidings.kinds.payments.attribution import Attribution, infer_scope
from tidings.kinds.registry import KINDS
from tidings.runtime import Runtime

MAX_REPORTED_ERRORS = 20


class ImportSummary(Response):
    applied: bool
    new: int
    by_kind: dict[str, int]
    policy_assigned: int
    review_required: int
    existing: Annotated[int, Meta(description="The number of records skipped because the id already exists.")]
    differing_lines: Annotated[
        list[int],
        Meta(
            description="Line numbers of skipped records whose stored endpoint is deleted, or has a"
            " different URL or secret."
        ),
    ]


@dataclass
class ImportSnapshot:
    """The database state against which the import records are validated."""

    revision: int  # the highest `endpoints.revision`, read before the other fields
    owners: set[str]
    config: Config
    policies: set[tuple[str, str]]  # (owner, policy id)
    endpoints: dict[tuple[str, str], Endpoint]  # by (owner, id), including deleted endpoints
    endpoint_counts: Counter[tuple[str, str]]  # by (owner, kind), excluding deleted endpoints


class PlannedEndpoint(NamedTuple):
    endpoint: Endpoint
    audit_operation: str | None  # the audit operation that records the result of inferring the policy


class ImportPlan:
    def __init__(self, runtime: Runtime, snapshot: ImportSnapshot) -> None:
        self._runtime = runtime
        self._snapshot = snapshot
        self._line_numbers: dict[tuple[str, str], int] = {}  # the first line that has each (owner, id)
        self._differing_lines: list[int] = []  # see `ImportSummary.differing_lines`
        self._endpoint_counts = snapshot.endpoint_counts.copy()  # stored and planned endpoints
        self._planned: list[PlannedEndpoint] = []

    @property
    def new_endpoints(self) -> list[Endpoint]:
        return [planned.endpoint for planned in self._planned]

    def add_record(self, line_number: int, record: ImportedEndpoint) -> None:
        """Validate `record`, and add its endpoint to the plan unless the endpoint already exists.

        Raises `RequestError` if `record` is invalid.
        """
        rules, config = RULES_BY_KIND[record.kind], self._snapshot.config
        if (owner := get_owner(record)) not in self._snapshot.owners:
            owner_type, owner_id = split_owner(owner)
            raise build_import_error(f"There is no {owner_type} `{sanitize_text(owner_id)}`.")
        check_kind_specific_fields(record)
        if (first_line := self._line_numbers.setdefault((owner, record.id), line_number)) != line_number:
            raise build_import_error(f"This owner has the same `id` on line {first_line}.")
        options = get_options(record)
        secret = rules.check_secret(record.secret, options)
        members = {name: getattr(record, name) for name in CREDENTIAL_MEMBERS}
        credentials, origin = apply_credential_members(
            self._runtime, rules.kind, members, Credentials(secret)
        )

        if existing := self._snapshot.endpoints.get((owner, record.id)):
            # An existing endpoint is never overwritten: a second import must not undo the tenant's secret
            # rotation or scope review.
            if existing.kind != record.kind:
                raise build_import_error(
                    f"This owner has an endpoint of the kind `{existing.kind}` with that `id`."
                )
            if not self._has_url_and_secret(existing, credentials):
                self._differing_lines.append(line_number)
            return

        rules.check_billing_plan(owner, config)
        types = rules.resolve_types(get_type_selection(record), owner, config)
        attribution = self._resolve_policy(record, owner)
        self._endpoint_counts[owner, record.kind] += 1
        if self._endpoint_counts[owner, record.kind] > rules.max_endpoints:
            raise build_import_error(
                f"An owner can have at most {rules.max_endpoints} endpoints of the kind `{record.kind}`."
            )
        endpoint = factory.build_endpoint(
            self._runtime,
            credentials,
            origin,
            self._endpoint_counts[owner, record.kind] - 1,
            id=record.id,
            kind=record.kind,
            owner=owner,
            name=record.description if record.name is None else record.name,
            types=types,
            options=options,
            enabled=attribution.enabled,
            version=attribution.version,
            policy_id=attribution.policy_id,
            scope_review_required=attribution.scope_review_required,
        )
        self._planned.append(PlannedEndpoint(endpoint, attribution.operation))

    def _has_url_and_secret(self, endpoint: Endpoint, expected: Credentials) -> bool:
        if not endpoint.encrypted_credentials:  # the endpoint is deleted
            return False
        saved = self._runtime.keyring.decrypt_endpoint_credentials(endpoint)
        return (saved.url, saved.secret) == (expected.url, expected.secret)

    def _resolve_policy(self, record: ImportedEndpoint, owner: str) -> Attribution:
        version = 1 if record.version is None else record.version
        if not KINDS[record.kind].has_policies:
            return Attribution(enabled=record.enabled, version=version)
        if record.policy_id is UNSET:
            attribution = infer_scope(record.evidence, enabled=record.enabled, version=version)
        else:
            attribution = Attribution(enabled=record.enabled, version=version, policy_id=record.policy_id)
        if attribution.policy_id and (owner, attribution.policy_id) not in self._snapshot.policies:
            raise build_import_error(f"The project has no policy `{sanitize_text(attribution.policy_id)}`.")
        return attribution

    def is_still_valid(self, owners: set[str], changed_endpoints: list[Endpoint]) -> bool:
        """Return False if a change since the snapshot conflicts with the plan.

        A planned endpoint conflicts in any of these cases:
        - Its owner is not in `owners`.
        - Its id is now in use.
        - Its owner could now exceed `max_endpoints`. Each of `changed_endpoints` counts as a new endpoint.
        """
        used_ids = {(endpoint.owner, endpoint.id) for endpoint in changed_endpoints}
        worst_case_counts = self._endpoint_counts + Counter(
            (endpoint.owner, endpoint.kind) for endpoint in changed_endpoints
        )
        return all(
            endpoint.owner in owners
            and (endpoint.owner, endpoint.id) not in used_ids
            and worst_case_counts[endpoint.owner, endpoint.kind] <= RULES_BY_KIND[endpoint.kind].max_endpoints
            for endpoint in self.new_endpoints
        )

    def build_summary(self, *, applied: bool) -> ImportSummary:
        operation_counts = Counter(planned.audit_operation for planned in self._planned)
        return ImportSummary(
            applied=applied,
            new=len(self._planned),
            by_kind=Counter(endpoint.kind for endpoint in self.new_endpoints),
            policy_assigned=operation_counts["webhook.policy_scope_assigned"],
            review_required=operation_counts["webhook.scope_review_required"],
            existing=len(self._line_numbers) - len(self._planned),
            differing_lines=self._differing_lines,
        )

    def build_audit_entries(self) -> Iterator[Publication]:
        config = self._snapshot.config
        resources_by_owner = defaultdict(list)
        for endpoint, operation in self._planned:
            resource = Resource("webhook_endpoint", endpoint.id)
            resources_by_owner[endpoint.owner].append(resource)
            if operation:
                details = {"project_id": split_owner(endpoint.owner)[1], "policy_id": endpoint.policy_id}
                audit_log_owner = get_audit_log_owner(endpoint.owner, config)
                yield build_audit_entry(
                    audit_log_owner, operation, Actor.for_system(), resources=[resource], details=details
                )
        # Yield one entry per owner, so that erasing a project can find its entry by `project_id`.
        for owner, resources in resources_by_owner.items():
            owner_type, owner_id = split_owner(owner)
            project_details = {"project_id": owner_id} if owner_type == "project" else {}
            yield build_audit_entry(
                get_audit_log_owner(owner, config),
                "operator.import",
                Actor.for_operator(),
                resources=resources,
                details={"endpoints": len(resources), **project_details},
            )


def build_plan(
    runtime: Runtime, snapshot: ImportSnapshot, records: Sequence[tuple[int, bytes]]
) -> ImportPlan:
    """Validate `records` against `snapshot`, and return the plan of the endpoints to create.

    If any record is invalid, raises one `RequestError` that lists the first MAX_REPORTED_ERRORS errors.
    """
    plan = ImportPlan(runtime, snapshot)
    errors = []
    for line_number, value in records:
        try:
            plan.add_record(line_number, decode_record(value))
        except RequestError as error:
            errors.append(f"Line {line_number}: {error.message}")
    if len(errors) > MAX_REPORTED_ERRORS:
        errors[MAX_REPORTED_ERRORS:] = [f"And {len(errors) - MAX_REPORTED_ERRORS:,} more."]
    if errors:
        raise build_import_error("\n".join(["Nothing was imported.", *errors]))
    return plan
