"""Every test shares one Kafka and one PostgreSQL. Each engine has its own database and topics."""

import os
from contextlib import AsyncExitStack, ExitStack

import pytest

from tests.support.engine import Engine
from tests.support.receiver import Receiver
from tests.support.servers import provide_servers
from tidings.local.certificates import LocalCA

# Longest first, so that no pytest-xdist worker starts one of them when the others are nearly done.
LONGEST_FILES = (
    "tests/integration/control/replay/test_replay.py",
    "tests/integration/kinds/audit/test_installation.py",
    "tests/integration/control/offsets/test_reset.py",
    "tests/faults/test_restarts.py",
    "tests/integration/control/erasure/test_erase.py",
    "tests/integration/local/test_dev.py",
    "tests/integration/kinds/payments/test_sending.py",
    "tests/integration/control/doctor/test_doctor.py",
    "tests/integration/telemetry/test_metrics.py",
    "tests/chaos/test_short_run.py",
    "tests/upgrade/test_upgrade.py",
)


def pytest_configure(config):
    """With pytest-xdist, the controller process starts the servers for all workers."""
    # Tests start hundreds of processes, and without cached bytecode each one compiles what it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if getattr(config.option, "numprocesses", None) and not hasattr(config, "workerinput"):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        brokers, database = stack.enter_context(provide_servers())
        os.environ.update(TIDINGS_TEST_KAFKA_BROKERS=brokers, TIDINGS_TEST_DATABASE_URL=database)


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        ranks = {config.rootpath / path: rank for rank, path in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.fixture(scope="session")
def servers():
    with provide_servers() as addresses:
        yield addresses


@pytest.fixture(scope="session")
async def receiver(tmp_path_factory):
    async with Receiver(LocalCA(tmp_path_factory.mktemp("ca"))) as https_receiver:
        yield https_receiver


@pytest.fixture(scope="session")
async def engine(servers, receiver):
    """A running engine shared by all tests, each with its own tenants. Never stop or pause it as a whole."""
    async with Engine(servers, receiver) as shared_engine:
        await shared_engine.start()
        yield shared_engine


@pytest.fixture
async def new_engine(servers, receiver):
    """A factory of engines private to one test: migrated but not started. Each takes a few seconds."""
    async with AsyncExitStack() as stack:

        async def create_engine(servers=servers, **settings):
            return await stack.enter_async_context(Engine(servers, receiver, **settings))

        yield create_engine


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        for live_engine in Engine.live_instances:
            report.sections.append((f"log of {live_engine.prefix}", live_engine.read_log()[-6000:]))
    return report
