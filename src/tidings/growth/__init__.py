"""Raises the partition count: fences the roles, drains each stage to a barrier, and moves the backlog."""
