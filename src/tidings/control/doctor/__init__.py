"""`tidings doctor`: read-only checks of an installation or an endpoint, each with a suggested fix."""
