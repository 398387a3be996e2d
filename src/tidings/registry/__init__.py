"""Decodes the records of a source's topic to JSON, and fetches their schemas from a schema registry."""
