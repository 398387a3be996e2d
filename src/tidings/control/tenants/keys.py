"""Creates API keys (project, service and operator keys), and defines their request and response models."""

import uuid
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict

from tidings.control import idempotency
from tidings.control.auth import principals
from tidings.control.auth.principals import Caller, KeyScope
from tidings.control.models import Name, Request, Response
from tidings.control.tenants import service
from tidings.core.errors import RequestError
from tidings.storage import config_cache, tenants

GrantedScope = Literal[KeyScope, "operator"]


class NewKey(Request):
    scopes: Annotated[list[GrantedScope], Meta(max_length=10)]
    name: Annotated[
        Name | None, Meta(description="The operations log shows this name. Required for an operator key.")
    ] = None
    project_id: Annotated[
        Name | None, Meta(description="Required, except with `allProjects` or for an operator key.")
    ] = None
    policy_id: Annotated[Name | None, Meta(description="Needs `projectId`. Default: `default`.")] = None
    all_projects: Annotated[bool, Meta(description="Create a service key, which reaches every project.")] = (
        False
    )


class Key(Response):
    id: str
    name: str | None
    project_id: Annotated[str | None, Meta(description="Null if the key is not limited to one project.")]
    policy_id: str | None
    scopes: list[str]


class KeyWithToken(Key):
    key: str


def find_request_error(request: NewKey) -> str | None:
    """Return the reason why the members of `request` contradict each other, or None."""
    is_operator_key = "operator" in request.scopes
    if not (is_operator_key or request.all_projects):
        if "tenants:write" in request.scopes:
            return "The scope `tenants:write` needs `allProjects`."
        return None if request.project_id else "The key needs `projectId`, or `allProjects`."
    if request.project_id or request.policy_id:
        return "With `allProjects` or the scope `operator`, omit `projectId` and `policyId`."
    if is_operator_key and set(request.scopes) != {"operator"}:
        return "`scopes` cannot combine `operator` with another scope. `operator` includes them all."
    if is_operator_key and not (request.name or "").strip():
        return "A key with the scope `operator` needs a `name`, which the operations log shows."
    return None


async def create_key(caller: Caller, request: NewKey) -> KeyWithToken:
    """Create an API key, and return it with its token. Only the token's hash is stored."""
    if message := find_request_error(request):
        raise RequestError("INVALID_REQUEST", message)
    token = principals.generate_token(principals.KEY_PREFIX)
    async with config_cache.config_transaction(caller.runtime.pool) as tx:
        await idempotency.claim_key(caller, tx)
        row = await tenants.upsert_row(
            tx,
            "api_keys",
            id=str(uuid.uuid4()),
            token_hash=principals.hash_token(token),
            name=request.name,
            project_id=request.project_id,
            policy_id=request.project_id and (request.policy_id or "default"),
            scopes=request.scopes,
        )
        await service.audit_row_change(caller, tx, "create", "api_keys", row)
    return KeyWithToken(**asdict(service.build_model(Key, row)), key=token)
