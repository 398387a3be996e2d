"""Fetches Kafka's tokens with the OAuth 2.0 client credentials grant.

The operator configures the token server's URL, so the egress policy for tenants' URLs does not apply.
"""

import ssl
from collections.abc import Mapping
from http import HTTPStatus
from http.client import HTTPException
from time import monotonic
from urllib import request
from urllib.error import URLError

from tidings.core.errors import ConfigurationError, UnavailableError
from tidings.core.kafka_login import OAuthLogin
from tidings.core.receiver_auth import OAuth2Auth
from tidings.core.tls import create_client_context
from tidings.core.token_grant import (
    CLIENT_REJECTED_STATUSES,
    Token,
    TokenResponseError,
    build_token_request,
    parse_token_response,
)
from tidings.kafka.tokens.provider import TokenProvider

SOCKET_TIMEOUT_SECONDS = 5.0
MAX_RESPONSE_BYTES = 256 * 1024


class OAuthTokenProvider(TokenProvider):
    def __init__(self, login: OAuthLogin, setting_names: Mapping[str, str]) -> None:
        super().__init__()
        self._login, self._names = login, setting_names
        self._auth = OAuth2Auth(login.token_url, login.client_id, login.client_secret, login.scope)
        # True to send the client credentials with HTTP Basic authentication, False to send them in the body.
        # `fetch_token` keeps the method that last succeeded.
        self._uses_basic_auth = True
        self._opener = _build_opener(login.ca_file, setting_names["ca_file"])
        self._server = f"The token server at {setting_names['token_url']}"
        self.timeout_message = f"{self._server} did not respond in time."
        self.refusal_message = (
            "Kafka refuses the token from {token_url}. Check {scope} and {extensions},"
            " and the issuer and audience that the broker expects."
        ).format_map(setting_names)

    def extensions(self) -> Mapping[str, str]:
        return self._login.extensions

    def fetch_token(self) -> Token:
        requested_at = monotonic()
        status, body = self._post_token_request(uses_basic_auth=self._uses_basic_auth)
        if status in CLIENT_REJECTED_STATUSES:
            other_status, other_body = self._post_token_request(uses_basic_auth=not self._uses_basic_auth)
            if other_status == HTTPStatus.OK:
                status, body, self._uses_basic_auth = other_status, other_body, not self._uses_basic_auth
        try:
            return parse_token_response(status, body, requested_at)
        except TokenResponseError as error:
            if status in (*CLIENT_REJECTED_STATUSES, HTTPStatus.FORBIDDEN):
                hint = "Check {client_id}, {client_secret} and {scope}.".format_map(self._names)
                raise ConfigurationError(f"{self._server} {error}. {hint}") from None
            raise UnavailableError(f"{self._server} {error}.") from None

    def _post_token_request(self, *, uses_basic_auth: bool) -> tuple[int, bytes]:
        """Return the response's status and body."""
        headers, body = build_token_request(self._auth, uses_basic_auth=uses_basic_auth)
        headers["User-Agent"] = "Tidings"
        token_request = request.Request(self._login.token_url, body, headers)  # noqa: S310
        try:
            with self._opener.open(token_request, timeout=SOCKET_TIMEOUT_SECONDS) as response:
                return response.status, response.read(MAX_RESPONSE_BYTES)
        except HTTPException:  # the message is omitted, because it can quote the response
            raise UnavailableError(f"{self._server} sent no valid HTTP response.") from None
        except OSError as error:
            cause = error.reason if isinstance(error, URLError) else error
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise ConfigurationError(
                    f"{self._server} has a certificate that failed verification:"
                    f" {cause.verify_message.rstrip('.')}. Add its CA to {self._names['ca_file']}."
                ) from None
            raise UnavailableError(f"{self._server} is unreachable: {cause}.") from None


def _build_opener(ca_file: str | None, setting_name: str) -> request.OpenerDirector:
    """Return an opener that honours HTTPS_PROXY, follows no redirect, and returns error responses."""
    context = create_client_context()
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
    except OSError as error:
        raise ConfigurationError(f"{setting_name} must be readable PEM: {error}") from None
    opener = request.OpenerDirector()
    for handler in request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler(context=context):
        opener.add_handler(handler)
    return opener
