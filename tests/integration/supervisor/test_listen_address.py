"""`tidings run` checks TIDINGS_LISTEN and TIDINGS_PUBLIC_LISTEN before it starts a role."""

import socket

import pytest

from tidings import settings
from tidings.core.errors import ConfigurationError
from tidings.local.ports import find_free_port
from tidings.supervisor.listen_check import check_listen_addresses
from tidings.supervisor.processes import Worker, supervise_workers


@pytest.mark.parametrize("address", ["127.0.0.1:{used_port}", "a..b:8080"])
def test_an_unusable_listen_address_starts_no_role(monkeypatch, address):
    monkeypatch.setattr(Worker, "start", lambda worker, _: pytest.fail(f"started {worker.name}"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listen = address.format(used_port=listener.getsockname()[1])
        invalid_settings = settings.Settings(
            kafka_brokers=(), database_url="postgresql://127.0.0.1/db?sslmode=yes", listen=listen
        )
        with pytest.raises(
            ConfigurationError, match=f"^TIDINGS_LISTEN cannot be used: {listen}.*sslmode=yes"
        ):
            supervise_workers(invalid_settings, ["projector"])


def test_the_public_address_is_checked_only_for_the_api_role(monkeypatch):
    monkeypatch.setattr(Worker, "start", lambda worker, _: pytest.fail(f"started {worker.name}"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        public_listen = f"127.0.0.1:{listener.getsockname()[1]}"
        invalid_settings = settings.Settings(
            kafka_brokers=(),
            database_url="postgresql://127.0.0.1/db?sslmode=yes",
            listen=f"127.0.0.1:{find_free_port()}",
            public_listen=public_listen,
            master_key=("A" * 43 + "=",),
            operator_token="token",
        )
        check_listen_addresses(invalid_settings, ["projector"])
        with pytest.raises(
            ConfigurationError, match=f"^TIDINGS_PUBLIC_LISTEN cannot be used: {public_listen}"
        ):
            supervise_workers(invalid_settings, ["api"])
