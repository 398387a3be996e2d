"""Validates an edit of an endpoint, and writes it to the endpoint's row and credentials."""

from typing import Any

from msgspec.structs import asdict

from tidings.control.endpoints import factory
from tidings.control.endpoints.change import Change
from tidings.control.endpoints.credential_versions import build_version_columns, get_rotation_overlap_ms
from tidings.control.endpoints.credentials import apply_credential_members, pop_credential_members
from tidings.control.endpoints.option_rules import build_options, pop_option_values
from tidings.control.endpoints.rules import EndpointRules
from tidings.core import clock
from tidings.core.config import Endpoint
from tidings.core.signing import DEFAULT_OVERLAP_SECONDS
from tidings.storage import endpoints


async def save_changes(
    rules: EndpointRules[Any, Any], change: Change, endpoint: Endpoint, changes: dict[str, Any]
) -> str | None:
    """Save `changes`, and add the audit entry. Return the new secret if one was issued, otherwise None.

    Each key of `changes` is an `Endpoint` field, an option or a credential member. Changing the `signature`
    option issues a new secret, because the endpoint then needs a different type of key.
    """
    runtime = change.caller.runtime
    saved_credentials = runtime.keyring.decrypt_endpoint_credentials(endpoint)
    members = pop_credential_members(changes)
    # A URL is lost if a database restore reverted it. Setting the URL again then counts as a change of
    # origin, so the caller must also resubmit the write-only credentials.
    is_url_lost = "url" in endpoint.lost_credentials
    saved_origin = "" if is_url_lost and "url" in members else endpoint.origin
    credentials, origin = apply_credential_members(
        runtime, rules.kind, members, saved_credentials, saved_origin
    )
    url_replaced = "url" in members if is_url_lost else credentials != saved_credentials

    saved_values = asdict(endpoint) | asdict(endpoint.options)
    changed_names = [name for name, value in changes.items() if value != saved_values[name]]
    # A write-only member counts as changed whenever it is set. Otherwise the audit entry would reveal whether
    # the submitted value equals the saved secret value.
    changed_names += [
        name
        for name, value in members.items()
        if getattr(credentials, name) != getattr(saved_credentials, name) or (value and name != "url")
    ]

    options, new_secret = build_options(rules.kind, pop_option_values(changes), endpoint.options), None
    if options.signature != endpoint.options.signature:
        change.caller.require_recent_sign_in()
        new_secret, overlap_ms = (
            factory.generate_secret_for(options),
            get_rotation_overlap_ms(endpoint, DEFAULT_OVERLAP_SECONDS * clock.SECOND_MS),
        )
        credentials = credentials.rotate_secret(new_secret, clock.get_time_ms(), overlap_ms)
    rules.check_edit(endpoint.options, options, credentials)

    columns = factory.build_credential_columns(runtime, endpoint.internal_id, credentials, origin)
    columns |= build_version_columns(endpoint, secret_replaced=bool(new_secret), url_replaced=url_replaced)
    if change.start_offsets is not None and not endpoint.enabled:
        columns["start_offsets"] = change.start_offsets
    updated = await endpoints.update_endpoint(
        change.tx, endpoint.internal_id, options=options, **changes, **columns
    )
    await change.add_audit_entry("update", updated, changed=sorted(changed_names))
    if new_secret:
        await change.add_audit_entry("secret_rotate", updated)
    return new_secret
