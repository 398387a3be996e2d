"""Authorizes a caller for a resource that is addressed by its own id, such as a job or a delivery."""

from tidings.control.auth.principals import Caller, KeyScope
from tidings.control.endpoints.messages import MESSAGE_RULES
from tidings.core.config import Endpoint, split_owner
from tidings.core.errors import NotFoundError


async def authorize_message_endpoint(
    caller: Caller, project_id: str | None, endpoint: Endpoint, permission: KeyScope, resource_name: str
) -> None:
    """Authorize `caller` for the project of `endpoint`. `project_id`, if set, must be that project.

    Raises NotFoundError(resource_name) if `endpoint` belongs to another tenant or is not a message endpoint.
    """
    owner_id = split_owner(endpoint.owner)[1]
    if endpoint.kind != MESSAGE_RULES.kind.name or project_id not in (None, owner_id):
        raise NotFoundError(resource_name)
    try:
        await MESSAGE_RULES.authorize_scope(caller, owner_id, permission)
    except NotFoundError:
        raise NotFoundError(resource_name) from None  # the same error as for an unknown id
