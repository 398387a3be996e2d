"""Pausing, resuming and cancelling deliveries."""
