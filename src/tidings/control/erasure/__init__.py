"""Erasing a tenant, payment, message key or actor, and the markers that record it."""
