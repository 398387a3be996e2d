"""Points an engine at a second Kafka cluster, and runs the commands of the page on moving to one."""

import os
from contextlib import contextmanager

import jgo

from tests.deploy.tools import get_java_path
from tests.support.manual import read_code_blocks, run_shell
from tidings.local.servers.process import Process
from tidings.local.servers.steps import run_steps

PAGE = "how-to/move-to-another-kafka-cluster.md"
MIRROR_MAKER = (
    "org.apache.kafka:connect-mirror:4.4.0+org.apache.kafka:connect-runtime:4.4.0"
    "+org.slf4j:slf4j-simple:1.7.36"
)
# These settings are for clusters of one broker, and keep MirrorMaker from writing to the old cluster.
TEST_PROPERTIES = """
replication.factor = 1
checkpoints.topic.replication.factor = 1
offset-syncs.topic.replication.factor = 1
offset.storage.replication.factor = 1
status.storage.replication.factor = 1
config.storage.replication.factor = 1
offset.storage.partitions = 1
offset-syncs.topic.location = target
emit.heartbeats.enabled = false
emit.checkpoints.enabled = false
plugin.discovery = service_load
"""


def use_cluster(engine, brokers):
    engine.brokers = engine.environ["TIDINGS_KAFKA_BROKERS"] = brokers


async def run_documented_step(engine, command, new_brokers="", **variables):
    """Runs the page's shell block that contains `command`, and returns its output."""
    [script] = [block for block in read_code_blocks(PAGE, "sh") if command in block]
    return await run_shell(script.replace("new-kafka:9092", new_brokers), engine.environ | variables)


@contextmanager
def run_mirror_maker(engine, new_brokers, directory, extra_topic):
    """Mirrors the engine's topics and `extra_topic` with the page's configuration."""
    [properties] = read_code_blocks(PAGE, "properties")
    properties = properties.replace("old-kafka:9092", engine.brokers).replace("new-kafka:9092", new_brokers)
    properties = properties.replace("tidings[", f"{extra_topic},{engine.prefix}[")
    (directory / "mm2.properties").write_text(properties + TEST_PROPERTIES)
    jars = os.pathsep.join(map(str, jgo.build(MIRROR_MAKER).all_jars))
    options = "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", jars
    command = [get_java_path(), *options, "org.apache.kafka.connect.mirror.MirrorMaker", "mm2.properties"]
    process = Process("MirrorMaker", directory / "mirror.log")
    try:
        run_steps(process.start_server(command, ready="Kafka MirrorMaker started", cwd=directory))
        yield
    finally:
        process.stop()
