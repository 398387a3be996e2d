"""Draws the chart of the performance page: `python -m tests.bench.chart figures.json chart.svg`.

Svix and Outpost ran on another machine, beside release 0.1.0. So every bar is a multiple of 0.1.0's figure on
the machine that measured the bar.
"""

import json
from html import escape
from pathlib import Path

import click

from tests.bench.builds import WORKING_TREE
from tests.bench.goals import GOALS, RATE
from tests.upgrade.release import RELEASE_COMMIT

# By workload and metric: the figures of 0.1.0 (the mean of two measurements), Svix and Outpost.
PEER_FIGURES = {
    ("http", RATE): (2460, 750, 1280),
    ("kafka", RATE): (7010, "no such input", "no such input"),
    ("five-endpoints", RATE): (6590, 2040, 1560),
    ("slow-receivers", RATE): (3280, 840, 1160),
    ("3000-origins", RATE): (755, 670, 1320),
    ("latency-100", "p99 ms"): (21.5, 4.9, 56),
    ("latency-100", "ms of CPU"): (10.4, 3.8, 3.1),
    ("latency-1000", "p50 ms"): (100, "overloaded", 58),
    ("latency-3000-origins", "p99 ms"): (7500, 6.9, 60),
    ("flood", "p99 ms"): (403.5, 128, 144),
    ("hanging", "p99 ms"): (263, "30% arrived", 123),
}
# The background is transparent, so each colour has a contrast of at least 3:1 with both white and black.
TEXT_COLOR = "#767d86"
SERIES_COLORS = {"Tidings": "#2f7fe0", "Tidings 0.1.0": "#8a9099", "Svix": "#c9761b", "Outpost": "#2a9670"}
COLUMN_WIDTH, LABEL_WIDTH, MAX_BAR_WIDTH = 440, 92, 270
HEADER_HEIGHT, PANEL_HEIGHT, BAR_PITCH = 52, 96, 16


def _draw_text(x, y, text, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(text)}</text>'


def _draw_panel(x, y, title, values):
    """`values` has one item for each of SERIES_COLORS: a ratio, or the reason why there is none."""
    yield _draw_text(x, y, title, 'font-size="13" font-weight="600"')
    max_ratio = max(value for value in values if not isinstance(value, str))
    for index, ((name, color), value) in enumerate(zip(SERIES_COLORS.items(), values, strict=True), 1):
        text_y, bar_x = y + 2 + index * BAR_PITCH, x + LABEL_WIDTH
        yield _draw_text(x, text_y, name)
        if isinstance(value, str):
            yield _draw_text(bar_x, text_y, value, 'font-style="italic"')
        else:
            width = max(value / max_ratio * MAX_BAR_WIDTH, 1)
            yield f'<rect x="{bar_x}" y="{text_y - 10}" width="{width:.1f}" height="12" fill="{color}"/>'
            yield _draw_text(bar_x + width + 6, text_y, f"{value:.{3 if value >= 1 else 2}g}×")


def _compute_values(goal, figures):
    current, release = (goal.get_figure(figures, name) for name in (WORKING_TREE.name, RELEASE_COMMIT))
    peer_release, *peers = PEER_FIGURES[goal.workload, goal.metric]
    return [
        current / release if current and release else "not measured",
        1,
        *(peer if isinstance(peer, str) else peer / peer_release for peer in peers),
    ]


def draw_chart(figures):
    goals = [goal for goal in GOALS if (goal.workload, goal.metric) in PEER_FIGURES]
    columns = {
        "Deliveries a second: longer is better": [goal for goal in goals if goal.metric == RATE],
        "Latency and CPU: shorter is better": [goal for goal in goals if goal.metric != RATE],
    }
    width, height = (
        len(columns) * COLUMN_WIDTH,
        HEADER_HEIGHT + max(map(len, columns.values())) * PANEL_HEIGHT,
    )
    elements = ["<title>Tidings, Svix and Outpost, as multiples of Tidings 0.1.0</title>"]
    for column_index, (heading, column_goals) in enumerate(columns.items()):
        x = 8 + column_index * COLUMN_WIDTH
        elements.append(_draw_text(x, 22, heading, 'font-size="16" font-weight="600"'))
        for index, goal in enumerate(column_goals):
            y = HEADER_HEIGHT + index * PANEL_HEIGHT
            elements += _draw_panel(x, y, goal.title, _compute_values(goal, figures))
    attributes = f'role="img" font-family="system-ui, sans-serif" font-size="12" fill="{TEXT_COLOR}"'
    root = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {attributes}>'
    return "\n".join([root, *elements, "</svg>\n"])


@click.command()
@click.argument("json_file", type=click.File())
@click.argument("svg_file", type=Path)
def main(json_file, svg_file):
    figures = json.load(json_file)
    if figures["baseline"] != RELEASE_COMMIT:
        raise click.ClickException(f"The baseline must be {RELEASE_COMMIT}, not {figures['baseline']}.")
    svg_file.write_text(draw_chart(figures))


if __name__ == "__main__":
    main()
