"""An OAuth token server for Kafka logins, and a broker that accepts only its tokens."""

import asyncio
import base64
import json
import time
from urllib.parse import unquote

from aiohttp import web

from tests.support.secured_broker import PASSWORD, SecuredKafka
from tidings.local.ports import LOOPBACK, find_free_port

SCOPE = "kafka"
_LOGIN_MODULE = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"


class OAuthKafka(SecuredKafka):
    """The SECURE listener offers only OAUTHBEARER, and checks each unsigned JWT's expiry and scope."""

    def __init__(self, directory):
        super().__init__(directory)
        self.properties |= {
            # The broker then closes a connection whose token has expired.
            "connections.max.reauth.ms": 3_600_000,
            "listener.name.secure.sasl.enabled.mechanisms": "OAUTHBEARER",
            "listener.name.secure.oauthbearer.sasl.jaas.config": (
                f'{_LOGIN_MODULE} required unsecuredLoginStringClaim_sub="broker"'
                f' unsecuredValidatorRequiredScope="{SCOPE}";'
            ),
        }


class TokenServer:
    """Issues unsigned JWTs to any client whose secret is PASSWORD. The subject is the client id."""

    def __init__(self, ca, lifetime_seconds=60):
        self.ca, self.lifetime_seconds = ca, lifetime_seconds
        self.port = find_free_port()
        self.url = f"https://{LOOPBACK}:{self.port}/realms/private-path/token"
        self.tokens = []
        self.request_count = 0
        self.accepts_basic_auth = True
        self.response = None  # if set, the keyword arguments of every response
        self.can_respond = asyncio.Event()
        self.can_respond.set()

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle_request, access_log=None))
        await self._runner.setup()
        await web.TCPSite(
            self._runner, LOOPBACK, self.port, ssl_context=self.ca.create_server_context()
        ).start()
        return self

    async def __aexit__(self, *_):
        self.can_respond.set()
        await self._runner.cleanup()

    def get_settings(self, client_id):
        return {
            "kafka_sasl_mechanism": "OAUTHBEARER",
            "kafka_oauth_token_url": self.url,
            "kafka_oauth_scope": SCOPE,
            "kafka_username": client_id,
            "kafka_password": PASSWORD,
        }

    def issue_token(self, subject, scope=SCOPE):
        now = time.time()
        claims = {"sub": subject, "scope": scope, "iat": int(now) - 1, "exp": now + self.lifetime_seconds}
        parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, claims))
        self.tokens.append("".join(f"{part.decode().rstrip('=')}." for part in parts))
        return self.tokens[-1]

    async def _handle_request(self, request):
        self.request_count += 1
        form = await request.post()
        await self.can_respond.wait()
        if self.response:
            return web.Response(**self.response)
        client_id, secret = form.get("client_id"), form.get("client_secret")
        if self.accepts_basic_auth and "Authorization" in request.headers:
            credentials = base64.b64decode(request.headers["Authorization"].removeprefix("Basic "))
            client_id, secret = map(unquote, credentials.decode().split(":"))
        if secret != PASSWORD or form.get("grant_type") != "client_credentials":
            return web.json_response({"error": "invalid_client", "error_description": secret}, status=401)
        token = self.issue_token(client_id, form.get("scope", "none"))
        return web.json_response({"access_token": token, "expires_in": self.lifetime_seconds})
