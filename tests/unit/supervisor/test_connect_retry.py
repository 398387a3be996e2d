"""Which errors end a worker's first start once FIRST_CONNECT_TIMEOUT_SECONDS has passed."""

from contextlib import AsyncExitStack
from unittest.mock import Mock

import pytest

from tidings.core.errors import ConfigurationError, MaintenanceError, UnavailableError
from tidings.supervisor import worker


async def test_a_first_start_waits_for_a_growth_but_not_for_an_unreachable_server(monkeypatch):
    errors = [MaintenanceError("a growth is unfinished"), UnavailableError("no response")]
    monkeypatch.setattr(worker, "open_runtime", Mock(side_effect=errors))
    monkeypatch.setattr(worker, "FIRST_CONNECT_TIMEOUT_SECONDS", -1)
    monkeypatch.setattr(worker, "heartbeat", Mock())
    with pytest.raises(ConfigurationError, match="no response"):
        await worker._connect_with_retry(AsyncExitStack(), None, "sender", is_first_start=True)
