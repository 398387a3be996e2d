"""An erased message's id, or an erased audit entry's uid, may be used again."""

import pytest

from tests.support.factories import NOW
from tests.support.unique_key_table import UniqueKeyTable
from tidings.core.clock import DAY_MS
from tidings.core.records import RecordOrigin
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.kind import MESSAGES

MESSAGE = {"projectId": "prj", "type": "t", "data": {}, "id": "m1", "key": "k1"}
ENTRY = {"organizationId": "org", "operation": "o", "uid": "u1", "actor": {"uid": "ada"}}


def get_duplicate_flags(unique_keys, kind, records):
    """Record `index` has the time NOW + 10 * index."""
    return [
        unique_keys.is_duplicate(kind, record, RecordOrigin(0, index, NOW + 10 * index))
        for index, record in enumerate(records)
    ]


@pytest.mark.parametrize(
    ("kind", "erased", "republished", "selectors"),
    [
        (MESSAGES, MESSAGE, MESSAGE, {"owner": "project:prj"}),
        (MESSAGES, MESSAGE, MESSAGE | {"key": None}, {"owner": "project:prj", "subjects": ["k1"]}),
        (AUDIT, ENTRY, ENTRY, {"owner": "organization:org"}),
        (AUDIT, ENTRY, ENTRY | {"actor": None}, {"actor": "ada"}),
    ],
    ids=["project", "key", "organization", "actor"],
)
def test_an_erased_id_is_reusable_once_and_reprocessing_gives_the_same_result(
    kind, erased, republished, selectors
):
    unique_keys = UniqueKeyTable()
    unique_keys.add_erasure(NOW + 15, **selectors)
    for _ in range(2):
        flags = get_duplicate_flags(unique_keys, kind, [erased, erased, republished, republished])
        assert flags == [False, True, False, True]
    assert min(unique_keys.expiry_times.values()) == NOW + 20 + DAY_MS


@pytest.mark.parametrize(
    "selectors", [{"subjects": ["k2"]}, {"subjects": ["k1"], "kind_name": "payments"}], ids=["key", "payment"]
)
def test_an_erasure_of_another_subject_makes_no_id_reusable(selectors):
    unique_keys = UniqueKeyTable()
    unique_keys.add_erasure(NOW + 5, owner="project:prj", **selectors)
    assert get_duplicate_flags(unique_keys, MESSAGES, [MESSAGE, MESSAGE | {"key": "k2"}]) == [False, True]
