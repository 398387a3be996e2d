"""The commands of `tidings`."""
