"""Relative links and anchors in the Markdown files resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(page):
    """Return `(target_path, anchor)` for each link in `page` that has no URL scheme."""
    links = re.findall(r"\]\((?![a-z]+:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    broken_links = [
        f"{target_path}#{anchor}"
        for target_path, anchor in list_relative_links(page)
        if not target_path.exists() or (anchor and anchor not in list_anchors(target_path))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    linked_paths = {target_path for target_path, _ in list_relative_links(ROOT / "README.md")}
    assert {page.resolve() for page in PAGES if page != ROOT / "README.md"} - linked_paths == set()
