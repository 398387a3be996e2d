"""Formats the results as text."""

from tests.bench.builds import WORKING_TREE
from tests.bench.goals import GOALS, RATE


def format_number(value):
    return "-" if value is None else f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def format_result(workload, build_name, result):
    metrics = ", ".join(f"{format_number(value)} {metric}" for metric, value in result["median"].items())
    failure = f"FAILED in run {len(result['runs']) + 1} with {result['error']} " if result["error"] else ""
    return f"{workload} ({build_name}): {failure}{metrics}"


def format_goal_table(figures):
    """Returns a Markdown table of the goals whose workloads were run, or "" if there is none."""
    build_names = list(figures["results"])
    rows = [
        _format_goal_row(goal, figures, build_names)
        for goal in GOALS
        if goal.workload in figures["results"][WORKING_TREE.name]
    ]
    if not rows:
        return ""
    header = ["Workload", "Unit", *build_names, "Ratio", "Goal", "Result"]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "".join(f"\n| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)


def _format_goal_row(goal, figures, build_names):
    ratio, reference = goal.compute_ratio(figures), goal.reference_workload or "the baseline"
    return [
        goal.title,
        RATE if goal.metric == RATE else "ms",
        *(format_number(goal.get_figure(figures, name)) for name in build_names),
        format_number(ratio),
        f"{'≥' if goal.metric == RATE else '≤'} {goal.target_ratio} of {reference}",
        "-" if ratio is None else "met" if goal.is_met(ratio) else "missed",
    ]
