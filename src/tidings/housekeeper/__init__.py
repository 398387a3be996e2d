"""Runs background jobs, such as the outbox relay, retention and replays. Several housekeepers may run."""
