"""Runs the real CLI as a developer would: with no settings and a private data directory."""

import asyncio
import os
import re
import signal
import subprocess
from contextlib import asynccontextmanager
from itertools import count

import psutil
from aiohttp import web

from tests.support.engine import COMMAND
from tests.support.waiting import wait_until


def find_processes_in(directory):
    return [
        process
        for process in psutil.process_iter(["cwd"])
        if (process.info["cwd"] or "").startswith(str(directory))
    ]


class CliProcess:
    def __init__(self, arguments, output_file, **options):
        self._output_file = output_file
        with output_file.open("wb") as output:
            self.process = subprocess.Popen(
                [*COMMAND, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
            )

    @property
    def output(self):
        return self._output_file.read_text()

    async def wait_for_output(self, pattern):
        def search_output():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, self.output
            return match

        return await wait_until(search_output, timeout=180)

    async def wait_for_exit_code(self):
        await wait_until(lambda: self.process.poll() is not None, timeout=200)
        return self.process.returncode

    async def stop(self, stop_signal=signal.SIGINT):
        self.process.send_signal(stop_signal)
        return await self.wait_for_exit_code()


class LocalEnvironment:
    def __init__(self, directory):
        self.directory = directory
        self._commands = []
        self._counter = count()
        self.state_directory = directory / "data/tidings/dev"
        self.temporary_directory = directory / "tmp"
        self.temporary_directory.mkdir()
        self._environ = {name: value for name, value in os.environ.items() if not name.startswith("TIDINGS_")}
        self._environ |= {"XDG_DATA_HOME": str(directory / "data"), "TMPDIR": str(self.temporary_directory)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._commands:
            command.process.kill()
            command.process.wait()

    def spawn(self, *arguments, **environ):
        output_file = self.directory / f"output-{next(self._counter)}"
        self._commands.append(
            CliProcess(arguments, output_file, cwd=self.directory, env=self._environ | environ)
        )
        return self._commands[-1]

    async def run(self, *arguments, stdin="", **environ):
        return await asyncio.to_thread(
            subprocess.run,
            [*COMMAND, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            cwd=self.directory,
            env=self._environ | environ,
            timeout=120,
        )

    async def start_dev(self, *options):
        self.dev = self.spawn("dev", *options, TIDINGS_MESSAGE_RETRY_DELAYS="0.2")
        await self.dev.wait_for_output("Ctrl-C stops")
        self.base_url = re.search(r"running at (\S+),", self.dev.output)[1]
        self.api_key = re.search(r"Bearer (\S+)'", self.dev.output)[1]

    async def listen(self, *options):
        listener = self.spawn("listen", *options)
        await listener.wait_for_output("Ctrl-C stops")
        listener.secret = re.search(r"whsec_\S+", listener.output)[0]
        return listener


@asynccontextmanager
async def serve_http_handler(*statuses):
    """A plain-HTTP server that responds with `statuses` and then 204. Yields its URL and request list."""
    requests, remaining_statuses = [], iter(statuses)

    async def handle_request(request):
        requests.append((dict(request.headers), await request.read()))
        return web.Response(status=next(remaining_statuses, 204))

    app = web.Application()
    app.router.add_post("/hooks", handle_request)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/hooks", requests
    finally:
        await runner.cleanup()
