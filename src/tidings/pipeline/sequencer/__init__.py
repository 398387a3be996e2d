"""Turns published records into numbered events."""
