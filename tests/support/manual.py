"""Runs the shell commands of a page of the manual, as they are printed."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language):
    text = (DOCS_DIRECTORY / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def build_shell_environ(environ):
    """Return `environ` with this interpreter's `tidings` and `python` on PATH."""
    return environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


async def run_shell(script, environ, **options):
    """Run `script`, and return its output. Every command must succeed."""
    result = await asyncio.to_thread(
        subprocess.run,
        ["bash", "-euo", "pipefail", "-c", script],
        env=build_shell_environ(environ),
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )
    assert result.returncode == 0, (script, result.stdout, result.stderr)
    return result.stdout
