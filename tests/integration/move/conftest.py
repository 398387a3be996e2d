import pytest

from tidings.local.servers.kafka import Kafka


@pytest.fixture(scope="package")
def new_brokers(tmp_path_factory):
    """The address of a second Kafka cluster."""
    with Kafka(tmp_path_factory.mktemp("kafka")) as kafka:
        yield kafka.bootstrap
