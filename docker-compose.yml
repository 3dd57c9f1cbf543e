# Kafka, two workers, simulated shoppers, Prometheus and Grafana, on one machine. See docs/operations.md.
#
#   export ARMSTREAM_TOKEN=$(openssl rand -hex 24)
#   docker compose up --build
name: armstream

x-armstream: &armstream
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  restart: unless-stopped

x-connection: &connection
  ARMSTREAM_BROKER: kafka:19092
  ARMSTREAM_TOKEN: ${ARMSTREAM_TOKEN:?set it to a secret, such as the output of openssl rand -hex 24}

x-worker: &worker
  <<: *armstream
  command: [worker]
  environment:
    <<: *connection
    ARMSTREAM_CONFIG: /etc/armstream/experiments.toml
    ARMSTREAM_HOST: 0.0.0.0
    ARMSTREAM_PORT: 6066
  volumes:
    - ./examples/experiments.toml:/etc/armstream/experiments.toml:ro
  depends_on:
    kafka: { condition: service_healthy }
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:6066/readyz')"]
    interval: 5s
    timeout: 5s
    start_period: 2m

services:
  kafka:
    image: apache/kafka:4.1.2
    restart: unless-stopped
    # One KAFKA_ property discards all of the image's own, so this list is the whole configuration.
    environment:
      CLUSTER_ID: YXJtc3RyZWFtLWxvY2FsIQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes:
      - kafka:/var/lib/kafka/data
    stop_grace_period: 30s
    healthcheck:
      # Kafka opens its ports once it can serve. Its own tools would start a JVM for each check.
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9092"]
      interval: 5s
      timeout: 5s
      start_period: 2m

  worker-1:
    <<: *worker
    ports: ["127.0.0.1:6066:6066"]

  worker-2:
    <<: *worker
    ports: ["127.0.0.1:6067:6066"]

  traffic:
    <<: *armstream
    command: [demo, --url, "http://worker-1:6066", --seconds, "0"]
    environment: *connection
    depends_on:
      worker-1: { condition: service_healthy }

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [armstream-token]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      timeout: 5s
      start_period: 1m

  grafana:
    image: grafana/grafana:12.2.1
    restart: unless-stopped
    # Viewers only, and so no password to keep.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/armstream.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - ./deploy/grafana/dashboards:/var/lib/grafana/dashboards:ro
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
    depends_on:
      prometheus: { condition: service_healthy }
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      timeout: 5s
      start_period: 1m

secrets:
  armstream-token:
    environment: ARMSTREAM_TOKEN

volumes:
  kafka:
  prometheus:
  grafana:
