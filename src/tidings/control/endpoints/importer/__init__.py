"""`tidings endpoints import`: imports endpoints and their secrets from another webhook service."""
