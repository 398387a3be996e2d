"""Caches TLS sessions by host name. A resumed handshake skips the certificate chain and its verification."""

import ssl

from tidings.core.cache import TwoGenerationCache

MAX_SESSION_COUNT = 10_240


class SessionCache:
    def __init__(self) -> None:
        self._sessions: TwoGenerationCache[str, ssl.SSLSession] = TwoGenerationCache(MAX_SESSION_COUNT)

    def attach(self, context: ssl.SSLContext) -> None:
        """Make `context` offer cached sessions. A host name must always use the same context."""
        wrap_bio = context.wrap_bio

        def wrap_bio_with_session(
            incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, server_side: bool, server_hostname: str
        ) -> ssl.SSLObject:
            return wrap_bio(
                incoming, outgoing, server_side, server_hostname, self._sessions.get(server_hostname)
            )

        # asyncio has no parameter for a session.
        context.wrap_bio = wrap_bio_with_session  # type: ignore[assignment, method-assign]

    def save(self, ssl_object: ssl.SSLObject) -> None:
        """Cache the session of `ssl_object`.

        Call this after the first response, because a TLS 1.3 session ticket arrives after the handshake.
        """
        if ssl_object.server_hostname and (session := ssl_object.session):
            self._sessions.put(ssl_object.server_hostname, session)
