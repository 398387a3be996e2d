"""The goal table and the chart that are derived from the benchmarks' figures."""

from xml.etree import ElementTree

from tests.bench import chart, goals, report
from tests.bench.builds import WORKING_TREE, Build
from tests.bench.runner import plan_runs
from tests.bench.workloads import WORKLOADS


def build_result(metric, value, error=None):
    return {"runs": [{metric: value}], "median": {metric: value}, "error": error}


FIGURES = {
    "baseline": "a911d72",
    "results": {
        "current": {
            "http": build_result("a second", 3400),
            "kafka": build_result("a second", 1000),
            "batches": build_result("a second", 2000),
            "flood": build_result("p99 ms", 100),
            "hanging": build_result("p99 ms", 20),
        },
        "a911d72": {
            "http": build_result("a second", 2000),
            "kafka": build_result("a second", 500, error="TimeoutError()"),
            "flood": build_result("p99 ms", 400),
            "hanging": build_result("p99 ms", 200),
        },
    },
}


def test_each_goal_has_a_workload_that_runs_by_default():
    assert {goal.workload for goal in goals.GOALS} == goals.ENGINE_GROUPS.keys() <= WORKLOADS.keys()


def test_table_compares_each_figure_with_its_reference_and_omits_a_failed_one():
    _, _, *lines = report.format_goal_table(FIGURES).strip().splitlines()
    assert [[cell.strip() for cell in line.split("|")[3:-1]] for line in lines] == [
        ["3,400", "2,000", "1.70", "≥ 1.6 of the baseline", "met"],
        ["1,000", "-", "-", "≥ 1.4 of the baseline", "-"],
        ["2,000", "-", "2.00", "≥ 2.5 of kafka", "missed"],
        ["100", "400", "0.25", "≤ 0.16 of the baseline", "missed"],
        ["20.0", "200", "0.10", "≤ 0.25 of the baseline", "met"],
    ]


def test_chart_shows_each_system_as_a_multiple_of_the_release():
    root = ElementTree.fromstring(chart.draw_chart(FIGURES))
    texts = [element.text for element in root.iterfind("{*}text")]
    assert texts[texts.index("Over HTTP") + 2 :: 2][:4] == ["1.7×", "1×", "0.3×", "0.52×"]
    assert texts[texts.index("From Kafka") + 2] == "not measured"


def test_builds_alternate_and_the_release_skips_newer_workloads(tmp_path):
    runs = plan_runs([WORKING_TREE, Build("release", tmp_path)], ["http", "batches"], 2)
    assert [(build.name, name) for build, name in runs] == [
        *[(name, "http") for name in ("current", "release", "release", "current")],
        *[("current", "batches")] * 2,
    ]
