"""Imports endpoints from another service. They keep their ids and secrets, so receivers need no change."""

from collections import Counter
from collections.abc import Sequence

from tidings.control.auditing import AuditTarget, write_operations_entries
from tidings.control.endpoints.importer.plan import ImportSnapshot, ImportSummary, build_plan
from tidings.control.endpoints.importer.record import build_import_error
from tidings.runtime import Runtime
from tidings.storage import config_cache, endpoints, outbox, tenants
from tidings.storage.pool import Db


async def import_endpoints(
    runtime: Runtime, records: Sequence[tuple[int, bytes]], *, apply: bool
) -> ImportSummary:
    """Validate `records`, which are (line number, JSON) pairs. If `apply`, save the new endpoints.

    The endpoints are saved in one transaction. If `records` is empty or any record is invalid, raises
    `RequestError` and saves nothing.
    """
    if not records:
        raise build_import_error("The file contains no endpoints.")
    while True:
        # Validation is slow, so it runs before the configuration lock is taken. If a concurrent change
        # conflicts with the plan, the loop validates the records again.
        snapshot = await _load_snapshot(runtime.pool, runtime.settings.brand)
        plan = build_plan(runtime, snapshot, records)
        if not apply:
            return plan.build_summary(applied=False)
        audit_entries = list(plan.build_audit_entries())
        start_offsets = await runtime.end_offset_reader.read_offsets() if plan.new_endpoints else {}
        async with config_cache.config_transaction(runtime.pool) as tx:
            owners = await tenants.list_owners(tx)
            if plan.is_still_valid(owners, await endpoints.list_changed_endpoints(tx, snapshot.revision)):
                await endpoints.insert_endpoints(tx, plan.new_endpoints, start_offsets)
                await outbox.add_records(tx, audit_entries)
                await write_operations_entries(
                    tx,
                    runtime.actor,
                    "operator.import",
                    [
                        (AuditTarget(owner), {"endpoints": count})
                        for owner, count in Counter(endpoint.owner for endpoint in plan.new_endpoints).items()
                    ],
                )
                return plan.build_summary(applied=True)


async def _load_snapshot(db: Db, brand: str) -> ImportSnapshot:
    revision = await endpoints.get_last_revision(db)
    saved_endpoints = await endpoints.find_endpoints(db)
    return ImportSnapshot(
        revision=revision,
        owners=await tenants.list_owners(db),
        config=await config_cache.load_config(db, brand, ["organizations", "projects", "audit_operations"]),
        policies=await tenants.list_policies(db),
        endpoints={(endpoint.owner, endpoint.id): endpoint for endpoint in saved_endpoints},
        endpoint_counts=Counter(
            (endpoint.owner, endpoint.kind) for endpoint in saved_endpoints if endpoint.encrypted_credentials
        ),
    )
