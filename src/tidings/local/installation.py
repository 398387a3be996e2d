"""A complete installation in one directory: the servers, a CA, the secrets and the engine."""

import base64
import os
import secrets
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct, field

from tidings import settings
from tidings.control.auth import principals
from tidings.control.installation.migrate import migrate_installation
from tidings.core.signing import generate_secret
from tidings.local import demo_tenant
from tidings.local.certificates import LocalCA, write_atomically
from tidings.local.ports import LOOPBACK, find_free_port
from tidings.local.servers.process import Process
from tidings.local.servers.stack import Servers, run_servers
from tidings.local.servers.steps import run_steps
from tidings.runtime import open_runtime
from tidings.settings import ENVIRONMENT_PREFIX
from tidings.supervisor import KILL_DELAY_SECONDS, ROLES, get_shutdown_timeout_seconds

MAX_LISTENERS = 8


class Identity(Struct, frozen=True):
    """The installation's secrets and listener ports, generated on the first run and stored with the data."""

    master_key: str = field(default_factory=lambda: base64.b64encode(secrets.token_bytes(32)).decode())
    operator_token: str = field(default_factory=lambda: secrets.token_hex(32))
    api_key: str = field(default_factory=lambda: principals.generate_token(principals.KEY_PREFIX))
    signing_secret: str = field(default_factory=generate_secret)
    # TIDINGS_EGRESS_EXEMPT lists these ports in advance, so that a new listener needs no engine restart.
    listener_ports: list[int] = field(
        default_factory=lambda: [find_free_port() for _ in range(MAX_LISTENERS)]
    )


class DataDirectory:
    """The files that the engine and its listeners share. The constructor creates any that are missing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ca = LocalCA(path / "ca")
        if not (file := path / "identity.json").exists():
            write_atomically(file, msgspec.json.encode(Identity()), mode=0o600)
        self.identity = msgspec.json.decode(file.read_bytes(), type=Identity)


class Installation:
    def __init__(
        self, data_directory: DataDirectory, local_servers: Servers, overrides: Mapping[str, str]
    ) -> None:
        self.data_directory = data_directory
        self.log_file = data_directory.path / "engine.log"
        self._servers = local_servers
        self.environ = {
            **overrides,
            **local_servers.get_environ(),
            "TIDINGS_MASTER_KEY": data_directory.identity.master_key,
            "TIDINGS_OPERATOR_TOKEN": data_directory.identity.operator_token,
            "TIDINGS_SHOW_EXEMPT_RESPONSES": "true",
            "TIDINGS_PARTITIONS": "2",
            "TIDINGS_CA_FILE": str(data_directory.ca.ca_file),
            "TIDINGS_EGRESS_EXEMPT": ",".join(
                f"{LOOPBACK}:{port}" for port in data_directory.identity.listener_ports
            ),
        }
        self.settings = settings.read_settings(self.environ)
        self._engine = Process(
            "The engine",
            self.log_file,
            orphan_signal=signal.SIGTERM,
            stop_timeout_seconds=get_shutdown_timeout_seconds("sender") + KILL_DELAY_SECONDS,
        )

    async def prepare(self) -> None:
        """Migrate the database and the topics, and create the demo tenant."""
        await migrate_installation(self.settings)
        async with open_runtime(self.settings) as runtime:
            await demo_tenant.create_tenant(runtime, self.data_directory.identity.api_key)

    def start(self) -> None:
        """Start the engine, and block until every role is ready."""
        inherited_environ = {
            name: value for name, value in os.environ.items() if not name.startswith(ENVIRONMENT_PREFIX)
        }
        # The log level must be info or debug, because `start_server` waits for the info message `ready`.
        log_level = "debug" if self.settings.log_level == "debug" else "info"
        environ = inherited_environ | self.environ | {"TIDINGS_LOG_LEVEL": log_level}
        command = [sys.executable, "-P", "-m", "tidings", "run", *ROLES]
        run_steps(self._engine.start_server(command, ready='"event":"ready"', env=environ))

    def raise_if_exited(self) -> None:
        """Raise TidingsError if PostgreSQL, Kafka or the engine has exited."""
        for process in self._servers.postgres, self._servers.kafka.controller, self._engine:
            process.raise_if_exited()

    def stop(self) -> None:
        """Stop the engine. The servers keep running."""
        self._engine.stop()


@contextmanager
def open_installation(directory: Path, overrides: Mapping[str, str]) -> Iterator[Installation]:
    """Yield an Installation whose servers are running. On exit, the engine stops before the servers."""
    data_directory = DataDirectory(directory)
    with run_servers(directory) as local_servers:
        local_installation = Installation(data_directory, local_servers, overrides)
        try:
            yield local_installation
        finally:
            local_installation.stop()
