"""The route that a client polls for a project's messages."""

from msgspec import Raw

from tidings.api.router import Routes
from tidings.control.auth.principals import Caller
from tidings.control.history import polling
from tidings.control.history.polling import FeedPage, MessageQuery
from tidings.kinds.messages.reducer import MessageBody

routes = Routes("Polling")


@routes("GET /v1/messages", response_type=FeedPage[MessageBody])
async def list_messages(caller: Caller, query: MessageQuery) -> FeedPage[Raw]:
    """List a project's messages, oldest first. Following `nextCursor` yields each message exactly once."""
    return await polling.list_messages(caller, query)
