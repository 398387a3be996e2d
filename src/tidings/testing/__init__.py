"""A pytest plugin whose `tidings_stack` fixture runs the local stack. It needs the `local` extra.

pytest loads this module in every run of every project that has Tidings installed. So the engine is imported
only when a fixture is used.
"""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tidings.local.installation import Installation
    from tidings.testing.receiver import Receiver, WebhookRequest
    from tidings.testing.stack import TidingsStack

__all__ = ["Receiver", "TidingsStack", "WebhookRequest"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tidings.testing import receiver, stack

    return getattr(stack if name == "TidingsStack" else receiver, name)


@pytest.fixture(scope="session")
def tidings_settings() -> Mapping[str, str]:
    """Extra `TIDINGS_*` settings for the engine. Override this fixture in `conftest.py` to set them."""
    return {}


@pytest.fixture(scope="session")
def _tidings_installation(tidings_settings: Mapping[str, str]) -> Iterator[Installation]:
    from tidings.testing.stack import run_installation

    with (
        tempfile.TemporaryDirectory(prefix="tidings-test-") as directory,
        run_installation(Path(directory), tidings_settings) as installation,
    ):
        yield installation


@pytest.fixture
def tidings_stack(_tidings_installation: Installation) -> Iterator[TidingsStack]:
    """A new project with an API key and a receiver. All tests of a session share one local stack."""
    from tidings.testing.stack import open_stack

    with open_stack(_tidings_installation) as stack:
        yield stack
