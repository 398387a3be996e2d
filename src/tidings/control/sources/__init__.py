"""Saves, previews and reports on sources, which map existing Kafka topics to records."""
