"""Admission control for the API and the dashboard: one tenant's load must not delay another's requests.

Each `api` process enforces the limits independently.
"""
