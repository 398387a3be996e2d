"""Reading history: deliveries, traces, rejected records and status."""
