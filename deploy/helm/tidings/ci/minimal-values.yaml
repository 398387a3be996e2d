# The minimum values, given a Secret named tidings.
kafka:
  brokers: [kafka.kafka:9092]
