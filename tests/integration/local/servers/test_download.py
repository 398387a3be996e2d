import hashlib
import os
import socket

import pytest
from jgo.maven import MavenContext

from tidings.core.errors import TidingsError
from tidings.local.servers import cache
from tidings.local.servers.download import install_jars
from tidings.local.servers.steps import run_steps


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def offline(monkeypatch):
    """Routes every download through a proxy address that refuses connections."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        yield


@pytest.mark.parametrize("program", [cache.get_java_program, cache.get_kafka_program])
def test_a_failed_download_raises_a_one_line_error_with_a_remedy(empty_cache, offline, program):
    with pytest.raises(TidingsError, match=f"^Could not fetch {program().name} .*try again") as error_info:
        run_steps(program().fetch_in_steps())

    assert "\n" not in str(error_info.value)
    assert not (program().directory / cache.COMPLETE).exists()


def test_a_jar_is_installed_only_if_it_has_its_pinned_checksum(tmp_path):
    jar = tmp_path / "repository/org/example/broker/1.0/broker-1.0.jar"
    jar.parent.mkdir(parents=True)
    maven = MavenContext(repo_cache=tmp_path / "repository", offline=True)
    pins = {"org.example:broker:1.0": hashlib.sha256(b"genuine").hexdigest()}

    jar.write_bytes(b"altered")
    with pytest.raises(TidingsError, match=r"broker-1\.0\.jar does not match its pinned checksum"):
        install_jars(pins, tmp_path, maven)
    assert not (tmp_path / jar.name).exists()

    jar.write_bytes(b"genuine")
    install_jars(pins, tmp_path, maven)
    assert (tmp_path / jar.name).read_bytes() == b"genuine"
