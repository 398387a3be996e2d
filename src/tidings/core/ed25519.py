"""Ed25519 signing keys and signatures: `v2a` for Standard Webhooks, and `v1a` for Svix."""

import base64
import hashlib
from contextlib import suppress
from functools import lru_cache
from secrets import token_bytes

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

PRIVATE_KEY_PREFIX = "whsk_"
PUBLIC_KEY_PREFIX = "whpk_"
SEED_BYTES = 32


def generate_private_key() -> str:
    return PRIVATE_KEY_PREFIX + _encode_base64(token_bytes(SEED_BYTES))


def is_private_key(text: str) -> bool:
    with suppress(ValueError):
        _load_private_key(text)
        return True
    return False


def derive_public_key(private_key: str) -> str:
    return PUBLIC_KEY_PREFIX + _encode_base64(_load_private_key(private_key).public_key().public_bytes_raw())


def sign_v2a(private_key: str, signing_id: str, id_: str, timestamp: int, body: bytes) -> str:
    """Sign the SHA-256 digest of the string `{signing_id}.{id_}.{timestamp}.{body}`."""
    digest = hashlib.sha256(f"{signing_id}.{id_}.{timestamp}.".encode() + body).digest()
    return "v2a," + _encode_base64(_load_private_key(private_key).sign(digest))


def sign_v1a(private_key: str, id_: str, timestamp: int, body: bytes) -> str:
    """Sign the string `{id_}.{timestamp}.{body}` without hashing it first."""
    content = f"{id_}.{timestamp}.".encode() + body
    return "v1a," + _encode_base64(_load_private_key(private_key).sign(content))


@lru_cache(maxsize=4096)
def _load_private_key(text: str) -> Ed25519PrivateKey:
    """Parse a `whsk_` key. Raises ValueError if `text` is invalid.

    Standard Webhooks encodes only the seed. Svix encodes the seed followed by the public key.
    """
    if not text.startswith(PRIVATE_KEY_PREFIX):
        raise ValueError(f"The key does not begin with {PRIVATE_KEY_PREFIX}.")
    encoded = text.removeprefix(PRIVATE_KEY_PREFIX)
    key_bytes = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    key = Ed25519PrivateKey.from_private_bytes(key_bytes[:SEED_BYTES])
    if key_bytes[SEED_BYTES:] not in (b"", key.public_key().public_bytes_raw()):
        raise ValueError("The bytes after the seed are not the seed's public key.")
    return key


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
