"""Performs one HTTP exchange with an endpoint: decrypts its credentials, signs the request and posts it."""

from collections import OrderedDict
from collections.abc import Awaitable
from dataclasses import dataclass

from tidings.core.config import Endpoint
from tidings.core.encryption import Keyring
from tidings.core.kind import Kind
from tidings.core.signing import Credentials
from tidings.egress.client import Client, SendResult
from tidings.egress.endpoint_client import EndpointClient
from tidings.egress.pool import Reservation
from tidings.egress.redaction import Redactor
from tidings.pipeline.sender.request_builder import Payload, build_headers

MAX_ENDPOINT_CLIENTS = 10_000


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Transport:
    """The values that all requests to one version of `endpoint` share."""

    endpoint: Endpoint
    kind: Kind
    timeout_seconds: float
    pool_key: str  # the connection pool's key for this endpoint's connections
    credentials: Credentials
    client: Client | EndpointClient
    redactor: Redactor | None

    def send_request(self, payload: Payload, reservation: Reservation, now: int) -> Awaitable[SendResult]:
        """Post `payload` to `endpoint`. `reservation` must have been made for `pool_key`.

        Raises `InvalidEventError` if the headers cannot be built, or `UnavailableError` if the request fails
        for a reason that the receiver did not cause.
        """
        headers = build_headers(self.kind, payload, self.endpoint, self.credentials, now)
        return self.client.post(
            self.credentials.url,
            headers,
            payload.body,
            self.timeout_seconds,
            reservation,
            redactor=self.redactor,
        )


class TransportFactory:
    def __init__(self, client: Client, keyring: Keyring) -> None:
        self._client, self._keyring = client, keyring
        # An LRU cache, keyed by the endpoint's internal id. It keeps a client's access token after the sender
        # has discarded an idle endpoint's `Transport`.
        self._endpoint_clients: OrderedDict[str, EndpointClient] = OrderedDict()

    def create_transport(self, kind: Kind, endpoint: Endpoint) -> Transport:
        """Raises `ConfigurationError` if the credentials of `endpoint` cannot be decrypted."""
        credentials = self._keyring.decrypt_endpoint_credentials(endpoint)
        client = (
            self._get_endpoint_client(endpoint, credentials) if credentials.auth or credentials.tls else None
        )
        return Transport(
            endpoint=endpoint,
            kind=kind,
            timeout_seconds=kind.get_timeout_seconds(endpoint),
            pool_key=client.get_pool_key(endpoint.origin) if client else endpoint.origin,
            credentials=credentials,
            client=client or self._client,
            redactor=Redactor(credentials) if kind.stores_response_bodies else None,
        )

    def _get_endpoint_client(self, endpoint: Endpoint, credentials: Credentials) -> EndpointClient:
        client = self._endpoint_clients.pop(endpoint.internal_id, None)
        if client is None or (client.auth, client.tls) != (credentials.auth, credentials.tls):
            client = EndpointClient(self._client, credentials.auth, credentials.tls)
        self._endpoint_clients[endpoint.internal_id] = client
        if len(self._endpoint_clients) > MAX_ENDPOINT_CLIENTS:
            self._endpoint_clients.popitem(last=False)
        return client
