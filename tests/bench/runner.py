"""Runs workloads on each build in turn, and records a failure without losing the other workloads' results."""

import asyncio
import signal
import statistics
import subprocess
import time
import traceback
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace

import click
import psutil
import uvloop

from tests.bench import report
from tests.bench.builds import WORKING_TREE
from tests.bench.goals import NEW_ENGINE_WORKLOADS
from tests.bench.workloads import RELEASE_WORKLOADS, RUN_ONCE, WORKLOADS, Bench


def plan_runs(builds, names, run_count):
    """Returns a (build, workload) pair for each run.

    The builds alternate, and so does the build that runs first. A machine's drift and the broker's JIT
    compiler then affect all builds equally.
    """
    rounds = [name for name in names for _ in range(1 if name in RUN_ONCE else run_count)]
    return [
        (build, name)
        for index, name in enumerate(rounds)
        for build in (reversed(builds) if index % 2 else builds)
        if name in RELEASE_WORKLOADS or not build.is_release
    ]


@dataclass
class Runner:
    servers: object
    sink: object
    run_count: int
    scale: float
    timeout_seconds: float  # for each run, except those of RUN_ONCE
    profiled_role: str | None

    def warm_up_broker(self):
        """Lets the broker's JIT compiler start on the code of large and of small requests."""
        runner = replace(self, run_count=1, profiled_role=None)
        runner.run_workloads([replace(WORKING_TREE, name="warm-up")], ["kafka", "http"])

    def run_workloads(self, builds, names):
        """Returns, by build and workload, the `runs`, their `median`, and the `error` or None.

        Each build has one engine for all the workloads. The engines are replaced after a failure, and after
        each run of NEW_ENGINE_WORKLOADS.
        """
        remaining = plan_runs(builds, names, self.run_count)
        results = {build.name: {} for build in builds}
        for build, name in remaining:
            results[build.name][name] = {"runs": [], "median": {}, "error": None}
        while remaining:
            try:
                uvloop.run(self._run_on_new_engines(remaining, results))
            except Exception as error:
                traceback.print_exc()
                if remaining:  # otherwise only an engine's cleanup failed
                    build, name = failed = remaining[0]
                    remaining = [run for run in remaining if run != failed]
                    results[build.name][name]["error"] = repr(error)[:200]
                    click.echo(report.format_result(name, build.name, results[build.name][name]))
        return results

    async def _run_on_new_engines(self, remaining, results):
        """Removes each run from `remaining` once it has succeeded."""
        async with AsyncExitStack() as stack:
            benches, start_seconds = {}, {}
            while remaining:
                build, name = remaining[0]
                if build not in benches:
                    engine = await stack.enter_async_context(build.create_engine(self.servers, self.sink))
                    started_at = time.time()
                    benches[build] = Bench(self.servers, self.sink, engine, await engine.start(), self.scale)
                    start_seconds[build] = time.time() - started_at
                with self._record_profile(build, benches[build], name):
                    metrics = await self._run_once(benches[build], name)
                result = results[build.name][name]
                result["runs"].append(metrics | {"s to start": start_seconds[build]})
                result["median"] = _compute_medians(result["runs"])
                if remaining.pop(0) not in remaining:
                    click.echo(report.format_result(name, build.name, result))
                if name in NEW_ENGINE_WORKLOADS:
                    return

    async def _run_once(self, bench, name):
        psutil.cpu_times_percent()  # starts the interval of the next call
        async with asyncio.timeout(None if name in RUN_ONCE else self.timeout_seconds):
            metrics = await WORKLOADS[name](bench)
        log = bench.engine.read_log()
        assert name.endswith("graceful-restart") or "restarting" not in log, f"a worker restarted:\n{log}"
        return metrics | {"% steal time": getattr(psutil.cpu_times_percent(), "steal", 0)}

    @contextmanager
    def _record_profile(self, build, bench, name):
        """Samples the first process of `profiled_role`, on the working tree only. Keeps the last run."""
        if not self.profiled_role or build != WORKING_TREE:
            yield
            return
        pid, path = bench.run.get_workers(self.profiled_role)[0].pid, f"{name}-{self.profiled_role}.stacks"
        command = ["py-spy", "record", "--nonblocking", "--format=raw", f"--pid={pid}", f"--output={path}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as profiler:
            try:
                yield
            finally:
                profiler.send_signal(signal.SIGINT)


def _compute_medians(runs):
    return {metric: statistics.median(run.get(metric, 0) for run in runs) for metric in runs[0]}
