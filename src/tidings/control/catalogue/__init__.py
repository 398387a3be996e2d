"""The catalogue of message event types, which the operator writes and tenants read."""
