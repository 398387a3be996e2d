"""Logs, metrics, heartbeats and the HTTP probes."""
