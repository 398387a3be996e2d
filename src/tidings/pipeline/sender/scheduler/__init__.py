"""Decides which request starts next. It does no I/O and reads no clock: callers pass `now`, in seconds.

- `batching`: sizes a batching endpoint's requests, and limits how long they linger.
- `congestion_window`: limits an endpoint's requests in flight.
- `circuit_breaker`: detects an unresponsive receiver, which then gets only probes.
- `endpoint_queue`: orders an endpoint's deliveries.
- `key_order`: holds back an ordered endpoint's deliveries until the earlier ones of their key have ended.
- `fair_scheduler`: allocates slots to endpoints.
"""
