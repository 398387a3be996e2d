"""A Kafka broker that enforces ACLs, with a listener for each authentication method."""

import asyncio
import shlex
from datetime import UTC, datetime, timedelta

from confluent_kafka import admin
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.waiting import wait_until
from tidings.local.certificates import LocalCA
from tidings.local.servers.kafka import Kafka

PASSWORD = "s3cret, with=signs"
PLAIN_USER = "plain-user"
LISTENERS = {"SECURE": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT", "MUTUAL": "SSL", "TLS": "SSL"}

_SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
_PLAIN = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{PLAIN_USER}="{PASSWORD}";'
_MECHANISMS = {"PLAIN": _PLAIN, "SCRAM-SHA-256": _SCRAM, "SCRAM-SHA-512": _SCRAM}


class SecuredKafka(Kafka):
    """The anonymous user is a super user. The broker itself and the tests' admin client use it."""

    def __init__(self, directory):
        self.ca = LocalCA(directory / "ca")
        properties = {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.ca.issue_certificate(),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca.ca_file,
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.secure.sasl.enabled.mechanisms": ",".join(_MECHANISMS),
            "listener.name.clear.sasl.enabled.mechanisms": "SCRAM-SHA-256",
            "listener.name.clear.scram-sha-256.sasl.jaas.config": _SCRAM,
            **{
                f"listener.name.secure.{mechanism.lower()}.sasl.jaas.config": jaas_config
                for mechanism, jaas_config in _MECHANISMS.items()
            },
        }
        super().__init__(directory / "kafka", listeners=LISTENERS, properties=properties)

    def get_client_settings(self, listener, **overrides):
        protocol = LISTENERS[listener]
        tls_settings = {"kafka_ca_file": self.ca.ca_file} if protocol.endswith("SSL") else {}
        return (
            {"kafka_brokers": self.get_addresses(listener), "kafka_security_protocol": protocol}
            | tls_settings
            | overrides
        )

    async def create_login(self, user, listener="SECURE", mechanism="SCRAM-SHA-512"):
        """Create the SASL `user` if necessary, and return the settings that log in as that user."""
        if mechanism != "PLAIN":
            info = admin.ScramCredentialInfo(admin.ScramMechanism[mechanism.replace("-", "_")], 4096)
            change = admin.UserScramCredentialUpsertion(user, info, PASSWORD.encode())
            await self._call_admin_api("alter_user_scram_credentials", [change])
        return self.get_client_settings(
            listener, kafka_sasl_mechanism=mechanism, kafka_username=user, kafka_password=PASSWORD
        )

    async def grant_acls(self, script):
        """Apply each `kafka-acls.sh` line of `script`. The local broker's jars do not include that tool."""
        bindings = []
        for line in script.splitlines():
            match shlex.split(line, comments=True):
                case [
                    "kafka-acls.sh",
                    "$@",
                    "--add",
                    "--allow-principal",
                    user,
                    resource_type,
                    name,
                    *operations,
                ]:
                    bindings += [
                        _build_acl_binding(user, resource_type[2:], name, operation)
                        for operation in operations[1::2]
                    ]
                case arguments:
                    assert arguments in ([], ["set", "-e"])
        await self._call_admin_api("create_acls", bindings)

        async def is_last_acl_visible():
            client = admin.AdminClient({"bootstrap.servers": self.bootstrap})
            last_binding = bindings[-1]
            acl_filter = admin.AclBindingFilter(
                last_binding.restype,
                last_binding.name,
                "LITERAL",
                last_binding.principal,
                "*",
                last_binding.operation,
                "ALLOW",
            )
            return await asyncio.wrap_future(client.describe_acls(acl_filter))

        await wait_until(is_last_acl_visible)

    async def _call_admin_api(self, method_name, changes):
        client = admin.AdminClient({"bootstrap.servers": self.bootstrap})
        await asyncio.gather(*map(asyncio.wrap_future, getattr(client, method_name)(changes).values()))


def _build_acl_binding(user, resource_type, name, operation):
    return admin.AclBinding(
        resource_type, name, "LITERAL", user, "*", operation.replace("Configs", "_configs"), "ALLOW"
    )


def create_client_certificate(ca, user):
    """Issue a certificate for `user` from `ca`, and return the settings for its files."""
    key, pem, now = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM, datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=x509.load_pem_x509_certificate(ca.ca_file.read_bytes()).subject,
        subject_name=x509.Name.from_rfc4514_string(user),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=1),
    ).sign(serialization.load_pem_private_key((ca.directory / "ca.key").read_bytes(), None), hashes.SHA256())
    cert_file, key_file = ca.directory / f"{user}.pem", ca.directory / f"{user}.key"
    cert_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {"kafka_cert_file": cert_file, "kafka_key_file": key_file}
