"""Infers the policy scope of an imported endpoint from the credentials that could have created it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tidings.core.records import Id


class Evidence(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """The credentials that the endpoint's creator held at the time of creation."""

    key_policies: Annotated[
        frozenset[Id], Meta(description="The policies of the API keys that could have created the endpoint.")
    ]
    recent_sign_in: Annotated[
        bool, Meta(description="True if a recent dashboard session could have created the endpoint.")
    ]


class Attribution(Struct, frozen=True, kw_only=True):
    """The endpoint fields to store, and the `operation` to audit as a system action."""

    enabled: bool
    version: int
    policy_id: str | None = None
    scope_review_required: bool = False
    operation: Literal["webhook.policy_scope_assigned", "webhook.scope_review_required"] | None = None


def infer_scope(evidence: Evidence | None, *, enabled: bool, version: int) -> Attribution:
    """Return the scope that `evidence` implies.

    If `evidence.key_policies` is empty, the endpoint is not restricted to a policy. If `evidence` is
    ambiguous or None, the endpoint is disabled, so that it cannot receive the payments of another policy.
    """
    if evidence and not evidence.key_policies:
        return Attribution(enabled=enabled, version=version)
    if evidence and len(evidence.key_policies) == 1 and not evidence.recent_sign_in:
        (policy,) = evidence.key_policies
        return Attribution(
            enabled=enabled, version=version, policy_id=policy, operation="webhook.policy_scope_assigned"
        )
    return Attribution(
        enabled=False,
        version=version + 1,
        scope_review_required=True,
        operation="webhook.scope_review_required",
    )
