"""Every Python example in the manual passes mypy in strict mode."""

import subprocess
import sys

import pytest

from tests.support.manual import DOCS_DIRECTORY, read_code_blocks


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_python_example_passes_strict_mypy(tmp_path):
    for page in [*DOCS_DIRECTORY.parent.glob("*.md"), *DOCS_DIRECTORY.rglob("*.md")]:
        for number, example in enumerate(read_code_blocks(page, "python"), 1):
            (tmp_path / f"{page.stem.replace('-', '_')}_{number}.py").write_text(example)
    (tmp_path / "shop.py").write_text(
        read_code_blocks("how-to/python-client.md", "python")[-1]
    )  # another imports it

    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "."], cwd=tmp_path, capture_output=True, text=True
    )

    assert process.returncode == 0, process.stdout + process.stderr
