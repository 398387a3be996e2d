"""The code blocks of the page of source recipes."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/how-to/source-recipes.md"


def read_source_recipe(heading, language):
    """Returns the code blocks in `language` of the section whose heading contains `heading`."""
    [section] = [text for text in PAGE.read_text().split("\n## ")[1:] if heading in text.partition("\n")[0]]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
