"""Mutual TLS against nginx, set up as the manual says, and OAuth against `oauth2-mock-server` from npm."""

import asyncio
import getpass
import grp
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
from base64 import urlsafe_b64decode
from contextlib import contextmanager, suppress

import aiohttp
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.deploy.tools import ROOT, get_tool_path, run_command
from tests.support.outcomes import get_attempts, wait_for_terminal_deliveries
from tests.support.receiver_auth import build_oauth2, get_ca_pem, issue_client_certificate
from tests.support.waiting import wait_until
from tidings.local.ports import find_free_port

pytestmark = pytest.mark.slow


@contextmanager
def run_server(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


async def start_engine(new_engine, receiver, port):
    engine = await new_engine(egress_exempt=f"{receiver.hosts[0]},localhost:{port}")
    await engine.start()
    await wait_until(lambda: is_listening(port))
    return engine, await engine.create_tenant()


def set_up_nginx(directory, server_ca, port, upstream_port):
    """Run the manual's `openssl` commands in `directory`, and write its nginx configuration there."""
    manual = (ROOT / "docs/how-to/mutual-tls.md").read_text(encoding="utf-8")
    commands, server_block = (
        re.search(rf"```{language}\n(.*?)```", manual, re.DOTALL)[1] for language in ("sh", "nginx")
    )
    run_command("sh", "-ec", commands, cwd=directory)
    leaf = server_ca.issue_cert("localhost")
    leaf.cert_chain_pems[0].write_to_path(directory / "server.pem")
    leaf.private_key_pem.write_to_path(directory / "server.key")
    server_block = server_block.replace(":3000", f":{upstream_port}").replace(" 443 ", f" 127.0.0.1:{port} ")
    temp_paths = "".join(
        f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(
        f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; {temp_paths} {server_block} }}"
    )


async def test_nginx_accepts_only_the_endpoint_with_the_client_certificate(new_engine, receiver, tmp_path):
    subjects, server_ca, port = [], trustme.CA(), find_free_port()

    async def handle_request(request):
        subjects.append(request.headers["X-Client-Subject"])
        return web.Response()

    nginx = await asyncio.to_thread(lambda: shutil.which("nginx") or get_tool_path("nginx"))
    async with RawTestServer(handle_request) as upstream:
        set_up_nginx(tmp_path, server_ca, port, upstream.port)
        with run_server(nginx, "-p", tmp_path, "-c", tmp_path / "nginx.conf", "-e", "stderr"):
            engine, tenant = await start_engine(new_engine, receiver, port)
            trust = {"ca": get_ca_pem(server_ca)}
            identity = {
                "certificate": (tmp_path / "client.pem").read_text(),
                "key": (tmp_path / "client.key").read_text(),
            }
            cases = [
                (trust | identity, 200),
                (trust, 400),
                (trust | issue_client_certificate(trustme.CA()), 400),
                (identity, None),
                (None, None),
            ]
            url = f"https://localhost:{port}/hooks"
            endpoints = [await tenant.key.post("/v1/endpoints", {"url": url, "tls": tls}) for tls, _ in cases]
            await engine.publish("messages", *(tenant.build_message() for _ in range(3)))
            for endpoint, (_, expected_status) in zip(endpoints, cases, strict=True):
                for delivery in await wait_for_terminal_deliveries(engine, endpoint, 3):
                    attempts = await get_attempts(engine, delivery)
                    assert {attempt["status"] for attempt in attempts} == {expected_status}
            assert subjects == ["CN=tidings"] * 3

            await tenant.key.patch(f"/v1/endpoints/{endpoints[0]['id']}", {"tls": trust})
            await engine.publish("messages", tenant.build_message())
            assert (await wait_for_terminal_deliveries(engine, endpoints[0], 4))[0]["state"] == "dead"


def decode_base64url(text):
    return urlsafe_b64decode(text + "==")


def verify_jwt(token, jwk):
    """Return the claims of the RS256 `token`. Raises InvalidSignature unless `jwk` signed it."""
    content, _, signature = token.rpartition(".")
    key = rsa.RSAPublicNumbers(*(int.from_bytes(decode_base64url(jwk[name])) for name in "en")).public_key()
    key.verify(decode_base64url(signature), content.encode(), padding.PKCS1v15(), hashes.SHA256())
    return json.loads(decode_base64url(content.partition(".")[2]))


async def test_a_token_from_an_oauth_server_reaches_the_receiver(new_engine, receiver, tmp_path):
    await asyncio.to_thread(run_command, "npm", "install", "--prefix", tmp_path, "oauth2-mock-server@9")
    port, pem_file = find_free_port(), receiver.ca.issue_certificate()
    program = tmp_path / "node_modules/.bin/oauth2-mock-server"
    with run_server(program, "-a", "127.0.0.1", "-p", str(port), "-c", pem_file, "-k", pem_file):
        engine, tenant = await start_engine(new_engine, receiver, port)
        mock = receiver.create_endpoint(401)
        auth = build_oauth2(f"https://localhost:{port}/token", scope="webhooks:receive other")
        endpoint = await tenant.create_message_endpoint(mock, auth=auth)
        await engine.publish("messages", *(tenant.build_message() for _ in range(5)))
        deliveries = await wait_for_terminal_deliveries(engine, endpoint, 5)
        context = ssl.create_default_context(cafile=receiver.ca.ca_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        async with (
            aiohttp.ClientSession() as http,
            http.get(f"https://localhost:{port}/jwks", ssl=context) as keys,
        ):
            [jwk] = (await keys.json())["keys"]
    assert [(delivery["state"], delivery["attempts"]) for delivery in deliveries] == [("delivered", 1)] * 5
    tokens = [request.headers["Authorization"].removeprefix("Bearer ") for request in mock.requests]
    assert len(tokens) == 6
    assert len(set(tokens)) <= 2
    assert {verify_jwt(token, jwk)["scope"] for token in tokens} == {"webhooks:receive other"}
