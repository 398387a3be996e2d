"""How many of an endpoint's waiting deliveries the sender keeps in memory."""

from tidings.pipeline.sender.state import EndpointState

MAX_WAITING_PER_ENDPOINT = 1000
MAX_BATCH_SCALE = 8  # the maximum multiplier of MAX_WAITING_PER_ENDPOINT for an endpoint that uses batching
PREFETCH_SECONDS = 1.0  # an endpoint keeps in memory the deliveries that it can start within this time


def get_batch_scale(state: EndpointState) -> int:
    return min(state.batching.capacity, MAX_BATCH_SCALE) if state.batching else 1


def get_max_waiting(state: EndpointState) -> int:
    return MAX_WAITING_PER_ENDPOINT * get_batch_scale(state) if state.batching else MAX_WAITING_PER_ENDPOINT


def get_prefetch_count(state: EndpointState, now: float) -> int:
    count = state.estimate_starts(now, PREFETCH_SECONDS)
    # Add one batch, because the next fetch starts only after half of the prefetched deliveries have started.
    if count and state.batching:
        count = (count + 1) * state.batching.capacity
    return min(count, get_max_waiting(state))


def get_key_prefetch_count(state: EndpointState) -> int:
    """Return how many deliveries of one ordering key may wait in memory for an earlier delivery to end."""
    request_count = max(int(PREFETCH_SECONDS / max(state.window.latency, 1e-4)), 2)
    count = request_count * state.batching.capacity if state.batching else request_count
    return min(count, get_max_waiting(state) // 2)


def get_stall_threshold(state: EndpointState, now: float) -> float:
    """Return the cutoff time: an ordering key is stalled if none of its deliveries has ended since then."""
    linger_seconds = state.batching.max_wait_seconds + PREFETCH_SECONDS if state.batching else 0
    return now - max(PREFETCH_SECONDS, 2 * state.window.latency) - linger_seconds
