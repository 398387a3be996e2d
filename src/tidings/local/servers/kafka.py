"""An Apache Kafka cluster on loopback, with its data in one directory."""

import base64
import json
import shutil
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from tidings.local.ports import LOOPBACK, find_free_port
from tidings.local.servers import cache
from tidings.local.servers.base import Server
from tidings.local.servers.process import Process
from tidings.local.servers.steps import Steps, interleave_steps

_PLAINTEXT_LISTENER = "PLAINTEXT"
_CONTROLLER_LISTENER = "CONTROLLER"
_PROPERTIES_FILE = "server.properties"

_JVM_OPTIONS = [
    "-Xms256m",
    "-Xmx768m",
    "-XX:+UseSerialGC",  # avoids GC threads, which would compete with Tidings for CPU on a small machine
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.io.tmpdir=tmp",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",  # logs "Kafka Server started"
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
]
_C1_ONLY_OPTION = "-XX:TieredStopAtLevel=1"
_ENVIRON = {"LC_ALL": "C.UTF-8"}


class Node(Server):
    """One Java process: a broker, the controller, or both."""

    def __init__(self, cluster: Kafka, node_id: int, roles: str, ports: dict[str, int]) -> None:
        self.id = node_id
        self.ports = ports
        """The port of each listener, by name."""
        self.directory = cluster.directory / f"node-{node_id}"
        self._cluster = cluster
        self._roles = roles
        self._process = Process("Kafka", self.directory / "server.log")

    @property
    def pid(self) -> int:
        return self._process.pid

    def start_in_steps(self) -> Steps:
        if self._process.is_running:
            return
        # Clear `tmp`, because a killed JVM does not delete the native libraries that it extracted there.
        shutil.rmtree(self.directory / "tmp", ignore_errors=True)
        (self.directory / "tmp").mkdir(parents=True)
        lines = (f"{name}={_format_property(value)}\n" for name, value in self._build_properties().items())
        (self.directory / _PROPERTIES_FILE).write_text("".join(lines))
        if not (self.directory / "data").exists():
            yield from self._format_storage()
        # With several nodes on one machine, the C2 compiler costs more CPU than it saves.
        options = [_C1_ONLY_OPTION] if len(self._cluster.brokers) > 1 else []
        yield from self._process.start_server(
            _build_java_command(*options, "kafka.Kafka", _PROPERTIES_FILE),
            ready="Kafka Server started",
            cwd=self.directory,
            env=_ENVIRON,
        )

    def raise_if_exited(self) -> None:
        self._process.raise_if_exited()

    def stop(self) -> None:
        self._process.stop()

    def _format_storage(self) -> Steps:
        """Format `tmp/data` and rename it to `data`, so that partly formatted storage is never used."""
        temporary_directory = self.directory / "tmp" / "data"
        config_file = self.directory / "tmp" / _PROPERTIES_FILE
        config_file.write_text((self.directory / _PROPERTIES_FILE).read_text() + "log.dirs=tmp/data\n")
        arguments = ["format", f"--cluster-id={self._cluster.id}", f"--config={config_file}"]
        yield from self._process.run_command(
            _build_java_command(_C1_ONLY_OPTION, "kafka.tools.StorageTool", *arguments),
            cwd=self.directory,
            env=_ENVIRON,
        )
        temporary_directory.rename(self.directory / "data")

    def _build_properties(self) -> dict[str, object]:
        return {
            "node.id": self.id,
            "process.roles": self._roles,
            "listeners": ",".join(f"{name}://{LOOPBACK}:{port}" for name, port in self.ports.items()),
            "log.dirs": "data",
            **self._cluster.properties,
        }


class Kafka(Server):
    """A local Kafka cluster. `brokers` is the number of brokers.

    A single broker is its own controller. Several brokers share a separate controller, so that any broker can
    be stopped.

    Every broker has a plaintext listener. `listeners` maps the names of further listeners to their security
    protocols. `properties` extends or overrides the configuration of every node.
    """

    def __init__(
        self,
        directory: Path,
        brokers: int = 1,
        *,
        listeners: Mapping[str, str] | None = None,
        properties: Mapping[str, object] | None = None,
    ) -> None:
        self.directory = directory.absolute()
        protocols = {_PLAINTEXT_LISTENER: "PLAINTEXT", **(listeners or {})}
        ports = [{name: find_free_port() for name in protocols} for _ in range(brokers)]
        controller_port = find_free_port()
        controller_ports = {_CONTROLLER_LISTENER: controller_port}
        if brokers == 1:
            self.controller = Node(self, 1, "broker,controller", ports[0] | controller_ports)
            self.brokers = [self.controller]
        else:
            self.controller = Node(self, 0, "controller", controller_ports)
            self.brokers = [Node(self, index + 1, "broker", ports[index]) for index in range(brokers)]
        self._nodes = list(dict.fromkeys([self.controller, *self.brokers]))
        self.properties: dict[str, object] = {
            "controller.quorum.voters": f"{self.controller.id}@{LOOPBACK}:{controller_port}",
            "controller.listener.names": _CONTROLLER_LISTENER,
            "inter.broker.listener.name": _PLAINTEXT_LISTENER,
            "listener.security.protocol.map": ",".join(
                f"{name}:{protocol}"
                for name, protocol in {_CONTROLLER_LISTENER: "PLAINTEXT", **protocols}.items()
            ),
            **_build_sizing_properties(brokers),
            **(properties or {}),
        }

    @property
    def id(self) -> str:
        return (self.directory / "cluster.id").read_text()

    @property
    def bootstrap(self) -> str:
        """The brokers' plaintext addresses, comma-separated."""
        return self.get_addresses(_PLAINTEXT_LISTENER)

    def get_addresses(self, listener: str) -> str:
        return ",".join(f"{LOOPBACK}:{broker.ports[listener]}" for broker in self.brokers)

    def start_in_steps(self) -> Steps:
        yield from interleave_steps(
            cache.get_java_program().fetch_in_steps(), cache.get_kafka_program().fetch_in_steps()
        )
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(self.directory.glob("node-*/data")):
            new_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).rstrip(b"=")
            (self.directory / "cluster.id").write_bytes(new_id)
        yield from interleave_steps(*(node.start_in_steps() for node in self._nodes))

    def stop(self) -> None:
        """Stop every node. The controller stops last, because a broker's controlled shutdown needs it."""
        with ExitStack() as stack:
            for node in self._nodes:
                stack.callback(node.stop)


def _build_sizing_properties(broker_count: int) -> dict[str, object]:
    replicas = min(broker_count, 3)
    return {
        "auto.create.topics.enable": False,
        "default.replication.factor": replicas,
        "group.initial.rebalance.delay.ms": 0,
        "log.cleaner.dedupe.buffer.size": 16 * 2**20,
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": replicas,
        "transaction.state.log.min.isr": replicas // 2 + 1,
        "transaction.state.log.num.partitions": 1,
        "transaction.state.log.replication.factor": replicas,
    }


def _build_java_command(*arguments: str) -> list[str | Path]:
    java = cache.get_java_program().directory / "lib" / "jvm" / "bin" / "java"
    return [java, *_JVM_OPTIONS, "-cp", cache.get_kafka_program().directory / "*", *arguments]


def _format_property(value: object) -> str:
    """Format `value` for a Java properties file, using JSON's string escapes."""
    return json.dumps(value if isinstance(value, bool) else str(value)).removeprefix('"').removesuffix('"')
