"""Renders the request bodies of past attempts. History stores only the event's body, not each attempt's."""

import msgspec

from tidings.core.endpoint_options import TEMPLATE_SEPARATOR, EndpointOptions
from tidings.core.events import Event
from tidings.core.templates import OutputLimitError
from tidings.kinds.registry import KINDS
from tidings.storage import option_versions
from tidings.storage.pool import Db

# Shown only if the database was restored from a backup that is older than the template.
UNKNOWN_BODY = "The template that rendered this body is no longer stored."


class BodyRenderer:
    """Caches the templates that it loads and compiles. Create one instance per request."""

    def __init__(self, db: Db) -> None:
        self._db = db
        self._options: dict[tuple[str, str | None], EndpointOptions | None] = {}

    async def render_body(self, event: Event, internal_id: str, body_format: str | None) -> str:
        """Return the body of `event` for an attempt that recorded `body_format`.

        If the template's output exceeds the size limit, the attempt sent no request. In that case, return
        `event.body` unchanged.
        """
        if (internal_id, body_format) not in self._options:
            self._options[internal_id, body_format] = await self._load_options(internal_id, body_format or "")
        if (options := self._options[internal_id, body_format]) is None:
            return UNKNOWN_BODY
        try:
            return KINDS[event.kind].render_body(event, options).decode()
        except OutputLimitError:
            return bytes(event.body).decode()

    async def _load_options(self, internal_id: str, body_format: str) -> EndpointOptions | None:
        format_name, _, digest = body_format.partition(TEMPLATE_SEPARATOR)
        template = await option_versions.find_template(self._db, internal_id, digest) if digest else None
        if digest and template is None:
            return None
        return msgspec.convert({"format": format_name or None, "template": template}, EndpointOptions)
