"""A local installation on real Kafka and PostgreSQL, for the demo, development and tests."""
