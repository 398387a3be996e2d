"""A private certificate authority, so that local receivers can serve HTTPS."""

import fcntl
import secrets
import ssl
import tempfile
from pathlib import Path

from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from tidings.local.ports import LOOPBACK

_LOOPBACK_NAMES = ("localhost", LOOPBACK, "::1")


class LocalCA:
    """Loads the CA in `directory`, creating it if necessary. Clients trust the PEM file `ca_file`."""

    def __init__(self, directory: Path) -> None:
        import trustme  # optional: the `local` extra

        self.directory = directory.absolute()
        self.ca_file = self.directory / "ca.pem"
        key_file = self.directory / "ca.key"
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.directory / "ca.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.ca_file.exists():
                new_ca = trustme.CA(path_length=0, organization_name="Tidings local CA")
                write_atomically(key_file, new_ca.private_key_pem.bytes(), mode=0o600)
                write_atomically(self.ca_file, new_ca.cert_pem.bytes(), mode=0o644)
        self._ca = trustme.CA.from_pem(self.ca_file.read_bytes(), key_file.read_bytes())

    def issue_certificate(self, *names: str) -> Path:
        """Return a PEM file with a new key and a certificate for `names` (default: loopback)."""
        certificate = self._ca.issue_cert(*names or _LOOPBACK_NAMES)
        # Kafka reads only PKCS #8 keys, and trustme writes OpenSSL's traditional format.
        key = load_pem_private_key(certificate.private_key_pem.bytes(), password=None)
        key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        file = self.directory / f"server-{secrets.token_hex(8)}.pem"
        write_atomically(file, key_pem + certificate.cert_chain_pems[0].bytes(), mode=0o600)
        return file

    def create_server_context(self, *names: str) -> ssl.SSLContext:
        """Return a server context with a new certificate for `names`. The private key is not kept on disk."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._ca.issue_cert(*names or _LOOPBACK_NAMES).configure_cert(context)
        return context


def write_atomically(file: Path, content: bytes, *, mode: int) -> None:
    """Write `content` to a temporary file, set its permissions to `mode`, and rename it to `file`."""
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as temporary_file:
        temporary_file.write(content)
    Path(temporary_file.name).chmod(mode)
    Path(temporary_file.name).replace(file)
