"""`tidings move`: moves an installation to another Kafka cluster, as a planned move or as a failover."""
