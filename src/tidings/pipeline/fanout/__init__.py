"""Creates a delivery per event and endpoint in scope, at least once."""
