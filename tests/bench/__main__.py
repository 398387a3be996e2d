"""`make bench`: runs the workloads on the working tree and on another commit, and compares the figures."""

import json
import shutil
import sys
import tempfile
from itertools import groupby
from pathlib import Path

import click

from tests.bench import goals, report
from tests.bench.builds import WORKING_TREE, extract_build
from tests.bench.runner import Runner
from tests.bench.sink import Sink
from tests.bench.workloads import WORKLOADS
from tests.upgrade.release import RELEASE_COMMIT
from tidings.local.servers.stack import run_servers

# TIDINGS_EGRESS_EXEMPT lists every port, and must fit in one environment variable.
PORT_COUNT = 5000


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[WORKLOAD]...")
@click.option("--all", "run_all", is_flag=True, help="Run every workload, not only those that have a goal.")
@click.option("--baseline", default=RELEASE_COMMIT, show_default=True, help="The commit to compare with.")
@click.option("--no-baseline", is_flag=True, help="Run only the working tree.")
@click.option("--runs", type=click.IntRange(1), default=3, help="Report the median of this many runs.")
@click.option("--scale", default=1.0, help="Multiply each run's event count or duration.")
@click.option("--timeout", default=300.0, show_default=True, help="Fail a run after this many seconds.")
@click.option("--json", "json_file", type=Path, help="Write the figures to this file.")
@click.option("--profile", metavar="ROLE", help="Write py-spy's stacks to <workload>-<role>.stacks.")
def main(names, run_all, baseline, no_baseline, runs, scale, timeout, json_file, profile):
    names = names or list(WORKLOADS if run_all else goals.ENGINE_GROUPS)
    for program in ["wrk", "py-spy"] if profile else ["wrk"]:
        if not shutil.which(program):
            raise click.ClickException(f"`{program}` is not on PATH.")
    with tempfile.TemporaryDirectory(prefix="tidings-bench-") as directory:
        builds = [WORKING_TREE] if no_baseline else [WORKING_TREE, extract_build(baseline, Path(directory))]
        results = {build.name: {} for build in builds}
        figures = {"baseline": None if no_baseline else baseline, "scale": scale, "results": results}
        with run_servers(Path(directory, "servers")) as servers:
            runner = Runner(servers, Sink(Path(directory, "ca"), PORT_COUNT), runs, scale, timeout, profile)
            runner.warm_up_broker()
            for _, [*group] in groupby(names, lambda name: goals.ENGINE_GROUPS.get(name, name)):
                for build_name, group_results in runner.run_workloads(builds, group).items():
                    results[build_name] |= group_results
                if json_file:
                    json_file.write_text(json.dumps(figures, indent=2, ensure_ascii=False) + "\n")
    click.echo(report.format_goal_table(figures))
    sys.exit(any(result["error"] for workloads in results.values() for result in workloads.values()))


if __name__ == "__main__":
    main()
