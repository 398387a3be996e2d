"""Opens connections to receivers: resolves the host, checks its addresses, and dials them.

Every address of a host must be public, unless the host's authority is in `settings.egress_exempt`.
"""

from tidings.egress import ip_policy, sockets, url_policy
from tidings.egress.certificates import CertificateVerifier
from tidings.egress.connection import Connection
from tidings.egress.dns import DnsQueryError, DnsResolver
from tidings.egress.errors import Phase, PrivateAddressError, RequestTrace
from tidings.egress.proxy import Proxy, ProxyConnectError
from tidings.settings import Settings


class Dialer:
    def __init__(self, settings: Settings, resolver: DnsResolver) -> None:
        self._resolver = resolver
        self._exempt_authorities = url_policy.parse_exemptions(settings.egress_exempt)
        self._verifier = CertificateVerifier(settings.ca_file)
        self._proxy = (
            Proxy(settings.egress_proxy, resolver, self._verifier) if settings.egress_proxy else None
        )

    async def open(
        self, authority: url_policy.Authority, trace: RequestTrace, verifier: CertificateVerifier | None
    ) -> Connection:
        """Connect to `authority`. If `verifier` is None, the shared TLS context is used."""
        addresses = await self._resolver.resolve(authority.host)

        trace.enter_phase(Phase.ADDRESS)
        if not self.is_exempt(authority) and not all(map(ip_policy.is_public, addresses)):
            # Omit the address: tenants see this message, and could use addresses to map the internal network.
            raise PrivateAddressError("the name resolves to a private or reserved address")

        async def dial(address: str, address_trace: RequestTrace) -> Connection:
            address_trace.enter_phase(Phase.CONNECTION, address)
            tcp_connection = await (self._proxy.open_tunnel if self._proxy else sockets.connect)(
                address, authority.port
            )
            address_trace.enter_phase(Phase.TLS, address)
            return await sockets.start_tls(
                tcp_connection, verifier or self._verifier, authority.host, address
            )

        connection = await sockets.connect_happy_eyeballs(addresses, dial, trace)
        trace.enter_phase(Phase.RESPONSE, connection.peer)
        return connection

    def is_exempt(self, authority: url_policy.Authority) -> bool:
        return authority in self._exempt_authorities

    def save_session(self, connection: Connection, verifier: CertificateVerifier | None) -> None:
        """Cache the TLS session of `connection` for resumption. Call after the first response."""
        if connection.ssl_object:
            (verifier or self._verifier).sessions.save(connection.ssl_object)

    async def raise_if_outage(self, error: Exception, phase: Phase) -> None:
        """If the local resolver or the egress proxy could have caused `error`, check that component's health.

        `phase` is the phase in which `error` occurred. Raises UnavailableError if the health check fails.
        """
        if phase is Phase.DNS and isinstance(error, DnsQueryError | TimeoutError):
            await self._resolver.check_health()
        elif self._proxy and phase >= Phase.CONNECTION and not isinstance(error, ProxyConnectError):
            await self._proxy.check_health(has_answered_connect=phase > Phase.CONNECTION)
