"""Commands accept and print non-ASCII text in every locale."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.engine import COMMAND
from tests.support.waiting import wait_until

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0"}


async def run_command(environ, *arguments, stdin=b""):
    """Arguments and output are bytes, so that the locale of the test process has no effect."""
    result = await asyncio.to_thread(
        subprocess.run, [*COMMAND, *arguments], env=environ, input=stdin, capture_output=True
    )
    assert b"Traceback" not in result.stderr, result.stderr.decode(errors="replace")
    return result


@pytest.fixture(scope="module")
async def message_key(engine):
    """The Latin-1 key of a message in history, whose body has characters outside Latin-1."""
    tenant = await engine.create_tenant()
    key = f"café-{tenant.project}"
    await engine.publish("messages", tenant.build_message(key=key, data={"name": "Zoë"}, id=f"東京-{key}"))

    async def is_projected():
        return (await engine.operator.call("GET", f"/admin/v1/trace/{key}")).json.get("events")

    await wait_until(is_projected)
    return key


@pytest.fixture
def latin1_locale(tmp_path):
    if not shutil.which("localedef") or not Path("/usr/share/i18n/locales/en_US").exists():
        pytest.skip("needs localedef and glibc's locale sources")
    subprocess.run(["localedef", "-i", "en_US", "-f", "ISO-8859-1", tmp_path / "en_US.latin1"], check=True)
    return {"LOCPATH": str(tmp_path), "LC_ALL": "en_US.latin1", "PYTHONUTF8": "0"}


@pytest.mark.parametrize("locale", [{"LC_ALL": "C"}, ASCII_LOCALE])
async def test_the_c_locale_reads_arguments_and_prints_as_utf8(engine, message_key, locale):
    result = await run_command(engine.environ | locale, "trace", message_key.encode(), "--body")

    assert result.returncode == 0
    assert f"東京-{message_key}".encode() in result.stdout


async def test_a_latin1_locale_prints_other_characters_as_escapes(engine, message_key, latin1_locale):
    result = await run_command(engine.environ | latin1_locale, "trace", message_key.encode("latin-1"))

    assert result.returncode == 0
    assert f"\\u6771\\u4eac-{message_key}".encode("latin-1") in result.stdout


async def test_the_c_locale_publishes_non_ascii_text_from_stdin(engine):
    tenant = await engine.create_tenant()
    record = json.dumps(tenant.build_message(key="crème"), ensure_ascii=False).encode()

    result = await run_command(
        engine.environ | ASCII_LOCALE, "publish", "messages", "-", "--wait", stdin=record
    )

    assert result.returncode == 0
    assert "crème".encode() in result.stdout


async def test_an_argument_that_is_not_utf8_is_reported_without_a_traceback(engine):
    result = await run_command(engine.environ | ASCII_LOCALE, "publish", "messages", b"caf\xe9.json")

    assert result.returncode == 1
    assert b"Cannot read caf" in result.stderr
