"""Reads the topics of sources, and writes the mapped records to the input topics."""
