"""The order in which tenants get the connections to one origin."""

from tidings.egress.round_robin_queue import RoundRobinQueue


def test_tenants_take_turns_and_each_keeps_its_order():
    queue = RoundRobinQueue()
    for item in "a1", "a2", "a3", "a4", "b1", "b2", "c1":
        queue.append(item[0], item)
    assert (queue.discard("c", "c1"), queue.discard("c", "c1"), queue.discard("a", "a2")) == (
        True,
        False,
        True,
    )
    assert [queue.pop_next() for _ in range(5)] == ["a1", "b1", "a3", "b2", "a4"]
    assert not queue
