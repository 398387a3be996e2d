import re
import sys

import pytest
from click.testing import CliRunner

from tests.support.local_environment import LocalEnvironment, find_processes_in
from tidings.cli import main
from tidings.core.errors import TidingsError
from tidings.core.verification import verify_signature
from tidings.kinds.registry import KINDS
from tidings.local import demo
from tidings.local.receiver import ReceivedRequest

SECRET = "whsec_" + "A" * 44


async def test_the_demo_delivers_each_kind_shows_a_retry_and_leaves_nothing_behind(tmp_path):
    with LocalEnvironment(tmp_path) as environment:
        command = environment.spawn("demo", TIDINGS_DATABASE_URL="not used", TIDINGS_TOPIC_PREFIX="not valid")
        assert await command.wait_for_exit_code() == 0, command.output
        assert not find_processes_in(tmp_path)

    assert sorted(re.findall(r"(\w+) +([a-z.]+).* verified +(\d+)", command.output)) == [
        ("audit", "release.create", "200"),
        ("messages", "invoice.paid", "200"),
        ("messages", "invoice.paid", "503"),
        ("payments", "payment.completed", "200"),
        ("payments", "payment.created", "200"),
        ("payments", "payment.submitted", "200"),
    ]
    assert not list(environment.temporary_directory.iterdir()) and not environment.state_directory.exists()


async def test_the_demo_fails_if_an_event_is_never_accepted(monkeypatch):
    monkeypatch.setattr(demo, "DELIVERY_TIMEOUT_SECONDS", 0)
    demo_receiver = demo.DemoReceiver()
    await demo_receiver.respond(ReceivedRequest(KINDS["payments"], {}, b"accepted", verified=True))
    await demo_receiver.respond(ReceivedRequest(KINDS["messages"], {}, b"never retried", verified=True))

    with pytest.raises(TidingsError, match="Only 1 of 2"):
        await demo_receiver.wait_for_deliveries(2)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_verification_requires_a_recent_signature_with_the_same_secret_and_body(kind):
    headers = kind.sign_request([SECRET], "id", 1000, b"{}")

    assert verify_signature(kind, SECRET, headers, b"{}", now=1001)
    assert not verify_signature(kind, SECRET, headers, b"{ }", now=1001)
    assert not verify_signature(kind, SECRET, headers, b"{}", now=2000)
    assert not verify_signature(kind, SECRET.replace("A", "B"), headers, b"{}", now=1001)
    for name in headers:
        for value in "", "²", "9" * 5000:
            assert not verify_signature(kind, SECRET, headers | {name: value}, b"{}", now=1001)


@pytest.mark.parametrize("command", ["demo", "dev"])
def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)

    result = CliRunner().invoke(main, [command])

    assert result.exit_code == 1 and "pip install '.[local]'" in result.output
