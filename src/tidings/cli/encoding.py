"""Makes commands accept and print non-ASCII text in any locale."""

import io
import os
import sys


def configure_encoding() -> None:
    """Make stdout escape unencodable characters. If the locale is ASCII, first re-execute in UTF-8 mode.

    A running interpreter cannot change the encoding of arguments, environment variables or file names, so it
    must re-execute. `PYTHONUTF8` is set so that child processes inherit UTF-8 mode. `-X utf8` is also passed,
    because `python -E` ignores `PYTHONUTF8`.
    """
    if sys.getfilesystemencoding() == "ascii":
        arguments = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"PYTHONUTF8": "1"})  # noqa: S606 (needs no shell)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
