"""Kafka and PostgreSQL on loopback, without Docker."""
