"""The values of `backlog.queue`: a priority, plus a multiple of QUEUE_COUNT if the endpoint is ordered."""

RETRY_QUEUE, FIRST_ATTEMPT_QUEUE, REPLAY_QUEUE = QUEUES = 0, 1, 2  # fetched in this order
QUEUE_COUNT = len(QUEUES)

# On an ordered endpoint, the first row of each ordering key is the head, and the other rows are blocked.
# Blocked rows have separate queue values, so that queries for due rows do not read them.
HEAD_OFFSET, BLOCKED_OFFSET = QUEUE_COUNT, 2 * QUEUE_COUNT
HEAD_QUEUES = tuple(queue + HEAD_OFFSET for queue in QUEUES)
ALL_QUEUES = tuple(range(3 * QUEUE_COUNT))


def expand_queue(queue: int) -> list[int]:
    """Return `queue`, and its counterparts for heads and for blocked rows."""
    return [queue, queue + HEAD_OFFSET, queue + BLOCKED_OFFSET]
