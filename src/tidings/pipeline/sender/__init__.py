"""Sends deliveries. Each endpoint has one owner process, so its limits and health need no coordination.

`role` reads deliveries into `pending_deliveries`, and `scheduler` selects the next request. `dispatcher`
sends it, `retry_policy` derives each delivery's new state, and `attempt_recorder` writes that to `journal`.
If a delivery must wait, `backlog_writer` stores it in PostgreSQL, and `backlog_reader` loads it when it is
due. `ordering` and `ordered_reader` connect an ordered endpoint's `KeyOrder` to the backlog.
"""
