# For trying Tidings: one broker, no Kafka authentication, and only the API published, on loopback.
# docs/how-to/deploy.md explains how to generate the three secrets.
name: tidings

x-tidings: &tidings
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    TIDINGS_KAFKA_BROKERS: kafka:9092
    TIDINGS_DATABASE_URL: postgresql://tidings:${POSTGRES_PASSWORD:?see docs/how-to/deploy.md}@postgres/tidings?sslmode=disable
    TIDINGS_MASTER_KEY: ${TIDINGS_MASTER_KEY:?see docs/how-to/deploy.md}
    TIDINGS_OPERATOR_TOKEN: ${TIDINGS_OPERATOR_TOKEN:?see docs/how-to/deploy.md}
    TIDINGS_PUBLIC_URL: http://127.0.0.1:8080

services:
  tidings:
    <<: *tidings
    ports: ["127.0.0.1:8080:8080"]
    restart: unless-stopped
    stop_grace_period: 80s
    depends_on:
      migrate: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 5s
      start_period: 60s

  migrate:
    <<: *tidings
    command: [migrate]
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 60s
      timeout: 30s
      start_period: 120s

  postgres:
    image: postgres:18
    restart: unless-stopped
    # Keep the volume's name. The image refuses to start on PostgreSQL 17 data that it finds at this path,
    # and a new name would start an empty database instead. docs/how-to/deploy.md has the upgrade steps.
    volumes: ["postgres:/var/lib/postgresql"]
    environment:
      POSTGRES_USER: tidings
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see docs/how-to/deploy.md}
    healthcheck:
      # Checks over TCP, because the temporary server that initializes a new database does not listen on TCP.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tidings]
      interval: 5s
      start_period: 60s

volumes:
  kafka:
  postgres:
