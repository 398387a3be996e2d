"""Projects the `events`, `deliveries` and `attempts` topics into the history tables."""
