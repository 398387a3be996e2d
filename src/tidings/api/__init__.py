"""The HTTP API. Each route module translates requests into calls to `tidings.control`."""
