"""A Kafka certificate issued by a CA that has no keyUsage extension."""

import shlex
import subprocess

import pytest

from tidings import settings
from tidings.kafka import clients
from tidings.local.servers.kafka import Kafka

OPENSSL_COMMANDS = [
    "req -x509 -newkey rsa:2048 -nodes -subj /CN=ca -keyout ca.key -out ca.pem",
    "req -newkey rsa:2048 -nodes -subj /CN=broker -keyout broker.key -out broker.csr",
    "x509 -req -in broker.csr -CA ca.pem -CAkey ca.key -CAcreateserial -extfile san.cnf -out broker.pem",
]


@pytest.mark.slow
async def test_a_ca_made_with_plain_openssl_req_is_trusted(tmp_path):
    (tmp_path / "san.cnf").write_text("subjectAltName=IP:127.0.0.1")
    for command in OPENSSL_COMMANDS:
        subprocess.run(["openssl", *shlex.split(command)], cwd=tmp_path, check=True, capture_output=True)
    keystore = tmp_path / "keystore.pem"
    keystore.write_text((tmp_path / "broker.key").read_text() + (tmp_path / "broker.pem").read_text())
    properties = {"ssl.keystore.type": "PEM", "ssl.keystore.location": keystore}
    with Kafka(tmp_path / "kafka", listeners={"TLS": "SSL"}, properties=properties) as kafka:
        environ = {
            "TIDINGS_KAFKA_BROKERS": kafka.get_addresses("TLS"),
            "TIDINGS_KAFKA_SECURITY_PROTOCOL": "SSL",
            "TIDINGS_KAFKA_CA_FILE": str(tmp_path / "ca.pem"),
            "TIDINGS_DATABASE_URL": "postgresql://localhost/unused",
        }
        async with clients.open_admin_client(settings.read_settings(environ)) as admin:
            assert len((await admin.describe_cluster())["brokers"]) == 1
