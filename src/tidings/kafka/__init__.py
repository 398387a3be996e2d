"""Kafka clients, topic definitions and administration, and reading and writing records."""
