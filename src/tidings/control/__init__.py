"""Tenant and operator use cases, shared by the API, the dashboard and the CLI."""
