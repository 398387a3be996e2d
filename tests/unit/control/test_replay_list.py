from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import msgspec

from tidings.control.history.selection import Selectors, resolve_selectors
from tidings.control.replay import queries, status
from tidings.control.replay.models import DEFAULT_STATES
from tidings.control.replay.plan import ReplayPlan
from tidings.core.config import Config, Organization, Project


def make_job_row(selectors, config):
    plan = ReplayPlan(
        search=resolve_selectors(selectors, config), states=DEFAULT_STATES, rate=None, issued_at=1
    )
    columns = {"id": "job", "state": "done", "queued": 0, "author_type": None, "target_endpoints": []}
    return {"plan": msgspec.json.encode(plan), **columns}


async def test_a_page_of_jobs_names_each_scope_and_hashes_each_owner_at_most_once(monkeypatch):
    config = Config(
        organizations={f"org_{index}": Organization(f"org_{index}", "free") for index in range(50)},
        projects={f"prj_{index}": Project(f"prj_{index}", f"org_{index}") for index in range(49)},
    )
    selectors = [
        Selectors(organization="org_47"),
        Selectors(organization="org_49"),  # has no project
        Selectors(project="prj_47"),
        Selectors(organization="org_48"),
        Selectors(project="prj_48"),
    ]
    rows = [make_job_row(item, config) for item in selectors]
    del config.organizations["org_48"], config.projects["prj_48"]
    hash_identifier = Mock(wraps=status.hash_identifier)
    monkeypatch.setattr(status, "hash_identifier", hash_identifier)
    monkeypatch.setattr(queries, "list_jobs", AsyncMock(return_value=rows))

    page = await status.list_jobs(SimpleNamespace(pool=None), config)

    assert [job.scope.describe() for job in page.items] == [
        "organization org_47",
        "organization org_49",
        "project prj_47",
        "organization (deleted)",
        "project (deleted)",
    ]
    assert hash_identifier.call_count <= len(config.organizations) + len(config.projects)
