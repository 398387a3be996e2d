"""Encrypts secrets at rest, with AES-256-GCM under the master keys."""

import os
from collections.abc import Sequence

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from tidings.core.config import Endpoint
from tidings.core.errors import ConfigurationError
from tidings.core.signing import Credentials

_NONCE_BYTES = 12
# This prefix marks credentials that include the URL. It deliberately makes release 0.1 fail to decode them.
# Without the prefix, release 0.1 would misuse the credentials during a rolling upgrade. It would post to the
# origin without the URL's path, or rewrite the credentials without the URL.
_FORMAT_PREFIX = b"\x02"


class Keyring:
    """Encrypts with the first of `keys`, and decrypts with any of them.

    `associated_data` binds a ciphertext to its row, so that a copy in another row fails to decrypt.
    """

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._ciphers = [AESGCM(key) for key in keys]

    def encrypt(self, plaintext: bytes, associated_data: str) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._ciphers[0].encrypt(nonce, plaintext, associated_data.encode())

    def decrypt(self, ciphertext: bytes, associated_data: str) -> bytes:
        for cipher in self._ciphers:
            try:
                return cipher.decrypt(
                    ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:], associated_data.encode()
                )
            except InvalidTag:
                continue
        raise ConfigurationError(
            "TIDINGS_MASTER_KEY does not hold the key that encrypted this database's secrets: none of its "
            f"{len(self._ciphers)} key(s) decrypts `{associated_data}`. Add the previous key to the list."
        )

    def encrypt_credentials(self, credentials: Credentials, internal_id: str) -> bytes:
        return self.encrypt(_FORMAT_PREFIX + msgspec.json.encode(credentials), internal_id)

    def decrypt_credentials(self, ciphertext: bytes, internal_id: str) -> Credentials:
        """Return the credentials as stored. `url` is empty if release 0.1 encrypted them."""
        plaintext = self.decrypt(ciphertext, internal_id).removeprefix(_FORMAT_PREFIX)
        return msgspec.json.decode(plaintext, type=Credentials)

    def decrypt_endpoint_credentials(self, endpoint: Endpoint) -> Credentials:
        """Return the credentials of `endpoint`, with the full URL in `url`.

        The URL usually comes from the credentials. Release 0.1 instead stores it in the plaintext column
        `endpoint.url`. That column is used if the credentials have no `url`, or if the column differs from
        `endpoint.origin`.
        """
        credentials = self.decrypt_credentials(endpoint.encrypted_credentials, endpoint.internal_id)
        if credentials.url and endpoint.url == endpoint.origin:
            return credentials
        return replace(credentials, url=endpoint.url)
