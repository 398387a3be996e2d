"""The commands and the app of docs/tutorial/portal.md, run as they are printed."""

import os
import re
import signal
import socket
import subprocess
from contextlib import ExitStack

import pytest
from playwright.async_api import expect

from tests.support.manual import build_shell_environ, read_code_blocks, run_shell
from tests.support.waiting import wait_until
from tidings.local.ports import find_free_port

pytestmark = pytest.mark.browser

PAGE = "tutorial/portal.md"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_the_tutorial_ends_with_an_embedded_portal_and_a_verified_delivery(tmp_path, page):
    start_stack, create_key, create_project, listen, start_app, publish = read_code_blocks(PAGE, "sh")
    [app_source], [_, expected_output] = read_code_blocks(PAGE, "python"), read_code_blocks(PAGE, "text")
    (tmp_path / "app.py").write_text(app_source)
    api_address, app_port = f"127.0.0.1:{find_free_port()}", find_free_port()
    environ = {name: value for name, value in os.environ.items() if not name.startswith("TIDINGS_")} | {
        "API": f"http://{api_address}",
        "APP": f"http://localhost:{app_port}",
        "TIDINGS_LISTEN": api_address,
        "XDG_DATA_HOME": str(tmp_path / "data"),
    }

    with ExitStack() as terminals:

        def open_terminal(name, script):
            """Run `script` until the test ends. Return a function that reads its output."""
            with (tmp_path / name).open("wb") as output:
                process = subprocess.Popen(
                    ["bash", "-c", script],
                    env=build_shell_environ(environ),
                    cwd=tmp_path,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            terminals.callback(process.wait, 120)
            terminals.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGTERM))

            def read_output():
                assert process.poll() is None, (tmp_path / name).read_text()
                return (tmp_path / name).read_text()

            return read_output

        read_stack_output = open_terminal("stack.log", start_stack)
        await wait_until(lambda: "Ctrl-C stops" in read_stack_output(), timeout=240)
        await run_shell(create_key + create_project, environ, cwd=tmp_path)
        read_listener_output = open_terminal("listener.log", listen)
        await wait_until(lambda: "Ctrl-C stops" in read_listener_output())
        environ["SECRET"] = re.search(r"whsec_\S+", read_listener_output())[0]
        read_app_output = open_terminal("app.log", start_app)
        await wait_until(lambda: is_listening(app_port))

        await page.goto(environ["APP"])
        frame = page.frame_locator("iframe")
        await expect(frame.get_by_role("article")).to_have_count(1)
        await run_shell(publish, environ, cwd=tmp_path)
        await wait_until(lambda: expected_output in read_app_output())

        async def shows_delivery():
            await frame.get_by_role("link", name="Deliveries").click()
            await expect(frame.get_by_role("search")).to_be_visible()
            return await frame.get_by_role("row").filter(has_text="Delivered").count()

        await wait_until(shows_delivery, interval=0.5)
        await frame.get_by_role("link", name="invoice.paid").click()
        await expect(frame.locator("#body")).to_contain_text('"data":{"total": 10}')
