"""An engine on dedicated servers, which can be frozen and killed."""

import resource
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.engine import Engine
from tests.support.receiver import Receiver
from tidings.local.certificates import LocalCA
from tidings.local.ports import find_free_port
from tidings.local.servers.stack import run_servers
from tidings.supervisor import ROLES


@asynccontextmanager
async def run_harness(brokers, log_file=None, **settings):
    """Yields the engine, its two runs of all roles, and its servers."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # the receivers hold thousands of sockets
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit % 2**64, 10_240), hard_limit))
    with (
        tempfile.TemporaryDirectory(prefix="tidings-chaos-") as directory,
        run_servers(Path(directory), brokers) as local_servers,
    ):
        addresses = local_servers.kafka.bootstrap, local_servers.postgres.url
        async with (
            Receiver(LocalCA(Path(directory) / "ca")) as receiver,
            Engine(addresses, receiver, partitions=8, **settings) as engine,
        ):
            engine.log_file = log_file or engine.log_file
            runs = [engine.spawn(*ROLES), engine.spawn(*ROLES, listen=f"127.0.0.1:{find_free_port()}")]
            for run in runs:
                await run.wait_until_ready()
            yield engine, runs, local_servers
