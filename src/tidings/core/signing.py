"""Signing secrets, and the signatures of Standard Webhooks and Svix."""

import base64
import hmac
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from secrets import token_bytes
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from tidings.core import ed25519
from tidings.core.clock import format_rfc3339
from tidings.core.errors import ConflictError, RequestError
from tidings.core.receiver_auth import Auth, TlsSettings

SECRET_PREFIX = "whsec_"  # noqa: S105 (a prefix, not a secret)
MIN_KEY_BYTES, MAX_KEY_BYTES = 24, 75  # the range that Svix accepts
DEFAULT_OVERLAP_SECONDS = 86400  # how long a replaced secret stays active
MAX_ACTIVE_SECRETS = 5  # each active secret adds a signature to every request


class Signer(Protocol):
    def __call__(
        self, secrets: Sequence[str], id_: str, timestamp: int, body: bytes, signing_id: str = "", /
    ) -> dict[str, str]:
        """Return the signature headers. `secrets` is newest first, and `timestamp` is in Unix seconds.

        `signing_id` identifies the endpoint. It is required only if `secrets` contains an Ed25519 key.
        """


class Credentials(Struct, frozen=True, omit_defaults=True):
    """The parts of an endpoint that are stored encrypted."""

    secret: str
    previous: str | None = None  # the secret that `secret` replaced
    previous_until: int = 0  # the expiry time of `previous`
    headers: dict[str, str] = {}
    url: str = ""  # the full URL, including the path and query
    older: tuple[tuple[str, int], ...] = ()  # (secret, expiry time) pairs older than `previous`, newest first
    auth: Auth | None = None
    tls: TlsSettings | None = None

    def __repr__(self) -> str:
        return "Credentials(…)"

    def get_active_secrets(self, now: int) -> tuple[str, ...]:
        """Return the secrets that are active at `now`, newest first."""
        if not self.previous:
            return (self.secret,)
        return self.secret, *(secret for secret, _ in self.list_active_replaced_secrets(now))

    def list_active_replaced_secrets(self, now: int) -> list[tuple[str, int]]:
        """Return the replaced secrets that are still active at `now`, each with its expiry time."""
        replaced = ((self.previous, self.previous_until), *self.older)
        return [(secret, expires_at) for secret, expires_at in replaced if secret and now < expires_at]

    def rotate_secret(self, secret: str, now: int, overlap_ms: int) -> Credentials:
        """Return a copy with `secret` as the newest secret. `self.secret` stays active for `overlap_ms`.

        Older secrets keep their expiry times. An `overlap_ms` of 0 revokes all previous secrets.
        Raises ConflictError if more than MAX_ACTIVE_SECRETS secrets would be active.
        """
        if not overlap_ms:
            return replace(self, secret=secret, previous=None, previous_until=0, older=())
        older = tuple(self.list_active_replaced_secrets(now))
        if 1 + len(older) >= MAX_ACTIVE_SECRETS:
            raise ConflictError(
                "TOO_MANY_SECRETS",
                f"{MAX_ACTIVE_SECRETS} secrets are active for this endpoint, which is the limit. Rotate "
                f"after {format_rfc3339(min(expires_at for _, expires_at in older))}, when the first "
                "expires, or with `overlapSeconds: 0`, which revokes all previous secrets.",
            )
        return replace(
            self, secret=secret, previous=self.secret, previous_until=now + overlap_ms, older=older
        )


def generate_secret() -> str:
    return SECRET_PREFIX + base64.b64encode(token_bytes(32)).decode()


def decode_secret(secret: str) -> bytes:
    """Return the Standard Webhooks key in `secret`. Raises ValueError if the key is not base64."""
    encoded = secret.removeprefix(SECRET_PREFIX)
    return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)


def is_standard_secret(secret: str) -> bool:
    """Return True if `secret`, with or without its prefix, is a Standard Webhooks key."""
    with suppress(ValueError):
        return MIN_KEY_BYTES <= len(decode_secret(secret)) <= MAX_KEY_BYTES
    return False


def check_secret(secret: str) -> str:
    """Return a caller-supplied `secret`, or raise RequestError if it is not a Standard Webhooks key."""
    if is_standard_secret(secret):
        return secret
    raise RequestError(
        "INVALID_SECRET",
        f"`secret` must be the base64 of {MIN_KEY_BYTES} to {MAX_KEY_BYTES} bytes, with or without the "
        f"prefix `{SECRET_PREFIX}`.",
    )


@lru_cache(maxsize=4096)
def get_keyed_hmac(secret: str, decode_key: Callable[[str], bytes]) -> hmac.HMAC:
    """Return a cached HMAC keyed with `secret`. Initializing the key costs more than signing a small body."""
    return hmac.new(decode_key(secret), digestmod="sha256")


def compute_signature(keyed_hmac: hmac.HMAC, id_: str, timestamp: int, body: bytes) -> bytes:
    mac = keyed_hmac.copy()
    mac.update(f"{id_}.{timestamp}.".encode() + body)
    return mac.digest()


def sign_standard_webhooks(
    secrets: Sequence[str], id_: str, timestamp: int, body: bytes, signing_id: str = ""
) -> dict[str, str]:
    """Return the `webhook-*` headers, with `v1` for each HMAC secret and `v2a` for each Ed25519 key."""
    signatures = [
        ed25519.sign_v2a(secret, signing_id, id_, timestamp, body)
        if secret.startswith(ed25519.PRIVATE_KEY_PREFIX)
        else _sign_v1(secret, id_, timestamp, body)
        for secret in secrets
    ]
    return _build_headers(id_, timestamp, signatures)


def sign_svix(secrets: Sequence[str], id_: str, timestamp: int, body: bytes) -> dict[str, str]:
    """Return the `webhook-*` headers, with `v1` for each HMAC secret and `v1a` for each Ed25519 key."""
    signatures = [
        ed25519.sign_v1a(secret, id_, timestamp, body)
        if secret.startswith(ed25519.PRIVATE_KEY_PREFIX)
        else _sign_v1(secret, id_, timestamp, body)
        for secret in secrets
    ]
    return _build_headers(id_, timestamp, signatures)


def _sign_v1(secret: str, id_: str, timestamp: int, body: bytes) -> str:
    signature = compute_signature(get_keyed_hmac(secret, decode_secret), id_, timestamp, body)
    return "v1," + base64.b64encode(signature).decode()


def _build_headers(id_: str, timestamp: int, signatures: list[str]) -> dict[str, str]:
    return {"webhook-id": id_, "webhook-timestamp": str(timestamp), "webhook-signature": " ".join(signatures)}
