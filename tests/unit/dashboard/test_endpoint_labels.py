from msgspec.structs import replace

from tests.support.factories import make_endpoint
from tidings.dashboard.labels import build_labels
from tidings.kinds.messages.kind import MESSAGES


def test_only_endpoints_with_the_same_name_get_an_id_suffix_long_enough_to_differ():
    names = {
        "a_shared_tail": "Billing",
        "b_shared_tail": " Billing ",
        "c": "Billing",
        "d": None,
        "e": "Search",
    }
    template = make_endpoint(MESSAGES, "project:p", "k")
    endpoints = [
        replace(template, id=id_, internal_id=id_, name=name, origin="https://shop.test")
        for id_, name in names.items()
    ]
    labels = build_labels(endpoints, names.keys() - {"c"})
    assert list(map(str, labels.values())) == [
        "Billing (a_shared_tail)",
        "Billing (b_shared_tail)",
        "Billing (deleted)",
        "shop.test",
        "Search",
    ]
