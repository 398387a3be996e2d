"""Operator routes that register tenants and sign in users. The host platform calls these routes."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.models import Empty, Name, Page, Request, Response, Time
from tidings.control.tenants import keys, portal, service
from tidings.control.tenants.keys import Key, KeyWithToken, NewKey
from tidings.control.tenants.portal import NewPortalLink
from tidings.control.tenants.service import CursorQuery
from tidings.core import clock
from tidings.core.config import format_owner

routes = Routes("Tenants")

Plan = Literal["free", "pro", "business", "enterprise"]


class EnterpriseFields(Request):
    name: Name


class Enterprise(Response):
    id: str
    name: str


class OrganizationFields(Request):
    name: Name
    plan: Plan
    enterprise_id: Name | None = None


class Organization(Response):
    id: str
    name: str
    plan: Plan
    enterprise_id: str | None


class MemberFields(Request):
    role: Annotated[Name, Meta(description="Only `owner` and `admin` manage webhooks.")]


class Member(Response):
    user_id: str
    role: str


class ProjectFields(Request):
    organization_id: Annotated[
        Name | None,
        Meta(description="If omitted, a new project gets its own organization, and none is moved."),
    ] = None


class Project(Response):
    id: str
    organization_id: str


class Policy(Response):
    id: str
    project_id: str


class KeysQuery(CursorQuery):
    project_id: Annotated[Name | None, Meta(description="List only this project's keys.")] = None


class NewSignIn(Request):
    user_id: Name
    authenticated_at: Time | None = None


class SignIn(Response):
    url: Annotated[str, Meta(description="A single-use dashboard link, valid for five minutes.")]
    token: Annotated[str, Meta(description="A bearer token for the same session, valid for eight hours.")]


@routes("GET /admin/v1/enterprises")
async def list_enterprises(caller: Caller, query: CursorQuery) -> Page[Enterprise]:
    """List enterprises."""
    return await service.list_resources(caller, Enterprise, "enterprises", query)


@routes("GET /admin/v1/enterprises/{id}")
async def get_enterprise(caller: Caller, id: str) -> Enterprise:
    """Read an enterprise."""
    return await service.get_resource(caller, Enterprise, "enterprises", id=id)


@routes("PUT /admin/v1/enterprises/{id}")
async def put_enterprise(caller: Caller, id: str, body: EnterpriseFields) -> Enterprise:
    """Create or update an enterprise."""
    return await service.put_resource(caller, Enterprise, "enterprises", id=id, name=body.name)


@routes("GET /admin/v1/organizations")
async def list_organizations(caller: Caller, query: CursorQuery) -> Page[Organization]:
    """List organizations."""
    return await service.list_resources(caller, Organization, "organizations", query)


@routes("GET /admin/v1/organizations/{id}")
async def get_organization(caller: Caller, id: str) -> Organization:
    """Read an organization."""
    return await service.get_resource(caller, Organization, "organizations", id=id)


@routes("PUT /admin/v1/organizations/{id}")
async def put_organization(caller: Caller, id: str, body: OrganizationFields) -> Organization:
    """Create or update an organization."""
    return await service.put_resource(caller, Organization, "organizations", id=id, **asdict(body))


@routes.register_for_accounts("GET /admin/v1/*/{id}/members")
async def list_members(caller: Caller, owner_type: str, id: str, query: CursorQuery) -> Page[Member]:
    """List members."""
    return await service.list_resources(
        caller, Member, "members", query, owner=await service.require_existing_owner(caller, owner_type, id)
    )


@routes.register_for_accounts("GET /admin/v1/*/{id}/members/{user}")
async def get_member(caller: Caller, owner_type: str, id: str, user: str) -> Member:
    """Read a member."""
    return await service.get_resource(
        caller, Member, "members", owner=format_owner(owner_type, id), user_id=user
    )


@routes.register_for_accounts("PUT /admin/v1/*/{id}/members/{user}")
async def put_member(caller: Caller, owner_type: str, id: str, user: str, body: MemberFields) -> Member:
    """Add a member, or change their role."""
    owner = await service.require_existing_owner(caller, owner_type, id)
    return await service.put_resource(
        caller, Member, "members", owner=owner, user_id=user, role=body.role.lower()
    )


@routes.register_for_accounts("DELETE /admin/v1/*/{id}/members/{user}", 204)
async def remove_member(caller: Caller, owner_type: str, id: str, user: str) -> None:
    """Remove a member."""
    await service.delete_resource(
        caller, "member", "members", owner=format_owner(owner_type, id), user_id=user
    )


@routes("GET /admin/v1/projects")
async def list_projects(caller: Caller, query: CursorQuery) -> Page[Project]:
    """List projects."""
    return await service.list_resources(caller, Project, "projects", query)


@routes("GET /admin/v1/projects/{id}")
async def get_project(caller: Caller, id: str) -> Project:
    """Read a project."""
    return await service.get_resource(caller, Project, "projects", id=id)


@routes("PUT /admin/v1/projects/{id}", service_scope="tenants:write")
async def put_project(caller: Caller, id: str, body: ProjectFields) -> Project:
    """Create a project and its `default` policy, or move an existing project to another organization."""
    if body.organization_id is None:
        return service.build_model(Project, await portal.ensure_project(caller, id))
    caller.require_operator()
    return service.build_model(Project, await service.put_project(caller, id, body.organization_id))


@routes("GET /admin/v1/projects/{id}/policies")
async def list_policies(caller: Caller, id: str, query: CursorQuery) -> Page[Policy]:
    """List a project's policies."""
    await service.require_existing_owner(caller, "project", id)
    return await service.list_resources(caller, Policy, "policies", query, project_id=id)


@routes("GET /admin/v1/projects/{id}/policies/{policy}")
async def get_policy(caller: Caller, id: str, policy: str) -> Policy:
    """Read a policy."""
    return await service.get_resource(caller, Policy, "policies", project_id=id, id=policy)


@routes("PUT /admin/v1/projects/{id}/policies/{policy}")
async def put_policy(caller: Caller, id: str, policy: str, body: Empty) -> Policy:
    """Create a policy."""
    return await service.put_resource(caller, Policy, "policies", project_id=id, id=policy)


@routes("GET /admin/v1/keys")
async def list_keys(caller: Caller, query: KeysQuery) -> Page[Key]:
    """List API keys."""
    if query.project_id is None:
        return await service.list_resources(caller, Key, "api_keys", query)
    await service.require_existing_owner(caller, "project", query.project_id)
    return await service.list_resources(caller, Key, "api_keys", query, project_id=query.project_id)


@routes("POST /admin/v1/keys", 201)
async def create_key(caller: Caller, body: NewKey) -> KeyWithToken:
    """Create an API key. Only this response includes the key's token."""
    return await keys.create_key(caller, body)


@routes("GET /admin/v1/keys/{id}")
async def get_key(caller: Caller, id: str) -> Key:
    """Read an API key."""
    return await service.get_resource(caller, Key, "api_keys", id=id)


@routes("DELETE /admin/v1/keys/{id}", 204)
async def revoke_key(caller: Caller, id: str) -> None:
    """Revoke an API key, and end the sessions that it created."""
    await service.delete_resource(caller, "key", "api_keys", id=id)


@routes("POST /admin/v1/sign-ins", 201)
async def create_sign_in(caller: Caller, body: NewSignIn) -> SignIn:
    """Start a session for a user whom the host platform has authenticated."""
    authenticated_at = clock.from_datetime(body.authenticated_at) if body.authenticated_at else None
    return SignIn(*await service.create_session(caller, body.user_id, authenticated_at))


@routes("POST /admin/v1/operator-sign-ins", 201)
async def create_operator_sign_in(caller: Caller, body: Empty) -> SignIn:
    """Start a session for the operator, who sees every tenant."""
    return SignIn(*await service.create_session(caller, None, None))


@routes("POST /admin/v1/portal-links", 201, service_scope="tenants:write")
async def create_portal_link(caller: Caller, body: NewPortalLink) -> SignIn:
    """Start a portal session that is limited to one project. It needs no user or membership."""
    return SignIn(*await portal.create_link(caller, body))
