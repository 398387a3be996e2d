import asyncio
import ssl

import pytest

from tidings.local.certificates import LocalCA


async def perform_handshake(server_context, ca_file, name):
    client_context = ssl.create_default_context(cafile=ca_file)
    client_context.verify_flags |= ssl.VERIFY_X509_STRICT
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", ssl=server_context)
    try:
        address = server.sockets[0].getsockname()
        _, writer = await asyncio.open_connection(*address, ssl=client_context, server_hostname=name)
        writer.close()
    finally:
        server.close()


async def test_a_certificate_passes_strict_verification_for_its_own_names_only(tmp_path):
    ca = LocalCA(tmp_path)
    context = ca.create_server_context("hooks.example.com", "127.0.0.1")

    await perform_handshake(context, ca.ca_file, "hooks.example.com")
    await perform_handshake(context, ca.ca_file, "127.0.0.1")
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        await perform_handshake(context, ca.ca_file, "localhost")


async def test_a_reloaded_authority_is_still_trusted(tmp_path):
    trusted_file = tmp_path / "trusted.pem"
    trusted_file.write_bytes(LocalCA(tmp_path / "ca").ca_file.read_bytes())

    await perform_handshake(LocalCA(tmp_path / "ca").create_server_context(), trusted_file, "localhost")


def test_only_the_owner_can_read_private_keys(tmp_path):
    LocalCA(tmp_path).issue_certificate("localhost")

    keys = [file for file in tmp_path.iterdir() if b"PRIVATE KEY" in file.read_bytes()]
    assert [key.stat().st_mode & 0o777 for key in keys] == [0o600, 0o600]
