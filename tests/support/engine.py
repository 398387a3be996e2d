"""Runs the real `tidings` command on a private database and topic prefix."""

import asyncio
import base64
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import asyncpg
import psutil
from aiokafka import AIOKafkaProducer

from tests.support.http import ApiClient
from tests.support.tenants import Tenant, make_unique_id
from tests.support.waiting import wait_until
from tidings import settings
from tidings.control.installation.migrate import migrate_installation
from tidings.core.offsets import PartitionId
from tidings.kafka import admin as kafka_admin
from tidings.kafka import clients
from tidings.kafka.reader import open_reader
from tidings.local.ports import find_free_port
from tidings.storage.pool import open_pool

COMMAND = [sys.executable, "-m", "tidings"]
SHORT_RETRY_DELAYS = "0.2,0.2"  # three attempts
DEFAULTS = {
    "partitions": "4",
    "payment_retry_delays": SHORT_RETRY_DELAYS,
    "audit_retry_delays": SHORT_RETRY_DELAYS,
    "message_retry_delays": SHORT_RETRY_DELAYS,
}


def get_worker_role(process):
    """Returns the role in a worker's command line, or None. Also works for a worker of release 0.1.0."""
    match = re.search(r"tidings(?: |\.supervisor\.)worker ([a-z]+)", " ".join(process.cmdline()))
    return match and match[1]


class EngineProcess:
    """One `tidings run` process."""

    def __init__(self, engine, roles, environ):
        self.engine, self.roles, self.listen_address = engine, roles, environ["TIDINGS_LISTEN"]
        self.base_url = f"http://{self.listen_address}"
        with engine.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "run", *roles], env=environ, stdout=log, stderr=log, start_new_session=True
            )

    async def wait_until_ready(self, probe="readyz"):
        """Waits until `/<probe>` returns 200. With `healthz`, that is as soon as the process listens."""

        async def is_probe_passing():
            assert self.process.poll() is None, self.engine.read_log()
            with suppress(aiohttp.ClientError):
                async with self.engine.session.get(f"{self.base_url}/{probe}") as response:
                    return response.status == 200

        await wait_until(is_probe_passing, timeout=120, interval=0.1)

    def get_workers(self, role=None):
        processes = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if (child_role := get_worker_role(child)) and role in (None, child_role):
                    processes.append(child)
        return processes

    async def stop(self):
        self.process.terminate()
        await wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def kill(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Engine:
    """`overrides` are settings by lower-case name. A value of None leaves the setting unset."""

    live_instances = []

    def __init__(self, servers, receiver, **overrides):
        self.brokers, self._admin_url = servers
        self.receiver = receiver
        self.prefix = make_unique_id("t")
        self.runs = []
        self._unused_tenants = []
        values = {
            "kafka_brokers": self.brokers,
            "database_url": urlsplit(self._admin_url)._replace(path=f"/{self.prefix}").geturl(),
            "topic_prefix": self.prefix,
            "master_key": base64.b64encode(os.urandom(32)).decode(),
            "operator_token": make_unique_id("operator"),
            "listen": f"127.0.0.1:{find_free_port()}",
            "ca_file": str(receiver.ca.ca_file),
            "egress_exempt": ",".join(receiver.hosts),
        }
        self.environ = {name: value for name, value in os.environ.items() if not name.startswith("TIDINGS_")}
        self.environ = self.build_environ(**values | DEFAULTS | overrides)

    def build_environ(self, **overrides):
        environ = self.environ | {f"TIDINGS_{name.upper()}": value for name, value in overrides.items()}
        return {name: str(value) for name, value in environ.items() if value is not None}

    @property
    def settings(self):
        return settings.read_settings(self.environ)

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tidings-engine-")))
            self.environ["TMPDIR"] = str(
                self.directory
            )  # so that the temporary files of a killed run are removed
            self.log_file = self.directory / "log"
            self.log_file.touch()
            await self._execute_as_admin(f"create database {self.prefix}")
            stack.push_async_callback(self._drop_database_and_topics)
            await self.run_migrations()
            self.db = await stack.enter_async_context(open_pool(self.settings))
            self.session = await stack.enter_async_context(aiohttp.ClientSession())
            self.operator = self.create_api_client(self.environ["TIDINGS_OPERATOR_TOKEN"])
            self._stack = stack.pop_all()
        self.live_instances.append(self)
        return self

    async def __aexit__(self, *_):
        self.live_instances.remove(self)
        self.kill()
        await self._stack.aclose()

    async def run_migrations(self):
        await migrate_installation(self.settings)

    async def _execute_as_admin(self, sql):
        connection = await asyncpg.connect(self._admin_url)
        try:
            await connection.execute(sql)
        finally:
            await connection.close()

    async def _drop_database_and_topics(self):
        with suppress(Exception):  # a test may have left its own servers stopped
            await self._execute_as_admin(f"drop database {self.prefix} with (force)")
            async with clients.open_admin_client(self.settings) as admin:
                await admin.delete_topics(
                    [
                        self.get_topic_name(name)
                        for name in await kafka_admin.describe_partitions(admin, self.settings)
                    ]
                )

    def spawn(self, *roles, **overrides):
        """Starts a run without waiting. It gets the engine's port only if `roles` is empty or has `api`."""
        if roles and "api" not in roles:
            overrides.setdefault("listen", self._choose_listen_address(roles))
        self.runs.append(EngineProcess(self, roles, self.build_environ(**overrides)))
        return self.runs[-1]

    def _choose_listen_address(self, roles):
        """Reuses the address of the last run of `roles`, if it has exited.

        The address is part of the fan-out's static member id. With a new one, a restarted fan-out waits for
        the session of its predecessor to expire.
        """
        last_run = next((run for run in reversed(self.runs) if run.roles == roles), None)
        if last_run and last_run.process.returncode is not None:
            return last_run.listen_address
        return f"127.0.0.1:{find_free_port()}"

    async def start(self, *roles, **overrides):
        run = self.spawn(*roles, **overrides)
        await run.wait_until_ready()
        return run

    async def stop(self):
        await asyncio.gather(*(run.stop() for run in self.runs))

    def kill(self):
        for run in self.runs:
            run.kill()

    def read_log(self):
        return self.log_file.read_text(errors="replace")

    async def run_cli(self, *arguments, stdin=b"", **overrides):
        """Runs `tidings <arguments>` and returns a CompletedProcess with text output."""
        process = await asyncio.create_subprocess_exec(
            *COMMAND,
            *map(str, arguments),
            env=self.build_environ(**overrides),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        try:
            stdout, stderr = await process.communicate(stdin)
        finally:
            if process.returncode is None:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout.decode(), stderr.decode())

    async def run_cli_json(self, *arguments, **options):
        result = await self.run_cli(*arguments, "--json", **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def create_api_client(self, token):
        return ApiClient(self.session, f"http://{self.environ['TIDINGS_LISTEN']}", token)

    async def sign_in(self, user_id, **members):
        return self.create_api_client(
            (await self.operator.post("/admin/v1/sign-ins", {"userId": user_id, **members}))["token"]
        )

    async def create_tenant(self):
        """Returns a new Enterprise tenant. Creates eight at a time, since each change waits for the lease."""
        if not self._unused_tenants:
            approve_origin = self.operator.post("/admin/v1/origins", {"origin": self.receiver.origin})
            _, *self._unused_tenants = await asyncio.gather(
                approve_origin, *(Tenant.create(self) for _ in range(8))
            )
        return self._unused_tenants.pop()

    def get_topic_name(self, name):
        return f"{self.prefix}.{name}"

    async def publish(self, kind, *records):
        """Publishes over HTTP with the operator token."""
        for start in range(0, len(records), 1000):
            await self.operator.post(f"/v1/publish/{kind}", records[start : start + 1000])

    async def produce(self, kind, *records, partition=0, **options):
        """Produces directly to Kafka. Each record is bytes, None, or a value to encode as JSON."""
        async with AIOKafkaProducer(bootstrap_servers=self.brokers, enable_idempotence=True) as producer:
            values = [
                record if record is None or isinstance(record, bytes) else json.dumps(record).encode()
                for record in records
            ]
            options = {"key": b"key", "partition": partition} | options
            await asyncio.gather(
                *[await producer.send(self.get_topic_name(kind), value, **options) for value in values]
            )

    async def read_records(self, topic):
        """Returns the value of every record currently in `topic`."""
        async with clients.open_admin_client(self.settings) as admin, open_reader(self.settings) as reader:
            partition_count = len((await kafka_admin.describe_partitions(admin, self.settings))[topic])
            batches = reader.read_since(
                {PartitionId(topic, partition): 0 for partition in range(partition_count)}
            )
            return [record.value async for batch in batches for record in batch]
