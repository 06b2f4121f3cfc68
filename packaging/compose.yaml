# PostgreSQL with the extension, one Kafka node and a relay, for trying outbox out. No port is published.
#
#   docker compose -f packaging/compose.yaml up --build
#   docker compose -f packaging/compose.yaml exec postgres psql -U postgres
name: outbox

services:
  postgres:
    build: {context: .., dockerfile: packaging/Dockerfile, target: postgres}
    environment:
      POSTGRES_PASSWORD: postgres
    configs:
      - {source: setup, target: /docker-entrypoint-initdb.d/outbox.sql}
    healthcheck:
      # Over TCP, since the server that runs the set-up listens on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1

  relay:
    build: {context: .., dockerfile: packaging/Dockerfile, target: relay}
    environment:
      OUTBOX_DATABASE_URL: postgres://relay:relay@postgres/postgres
      OUTBOX_BROKERS: kafka:9092
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_started}

configs:
  setup:
    content: |
      CREATE EXTENSION outbox;
      CREATE ROLE relay LOGIN PASSWORD 'relay' IN ROLE outbox_relay;
