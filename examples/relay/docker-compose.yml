# The relay in front of a Python service. docs/shipping.md says what to try.

services:
  relay:
    image: localhost/retriable-consumer:relay
    build:
      context: ../..
      args: { tls: "true", profile: release }
    pull_policy: never
    command: service resilient-consumer
    restart: unless-stopped
    depends_on:
      kafka: { condition: service_healthy }
      service: { condition: service_started }
    # The folder, since a mount of one file would not see that file replaced.
    volumes: ["./secrets:/run/secrets:ro"]
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_TOPIC: orders
      KAFKA_GROUP_ID: orders-relay
      KAFKA_PARTITION_ASSIGNMENT_STRATEGY: cooperative-sticky # a new member stops only what it takes
      KAFKA_EXTERNAL_SERVICE_URL: http://service:8000/orders
      SERVICE_HEADER_AUTHORIZATION: Bearer {file}
      SERVICE_HEADER_AUTHORIZATION_FILE: /run/secrets/token
      METRICS_ADDR: 0.0.0.0:9090
      RUST_LOG: info,consumer_resilient=warn # no line for each record
    healthcheck:
      # The image has bash but no curl.
      test:
        - CMD
        - bash
        - -c
        - exec 3<>/dev/tcp/127.0.0.1/9090 && printf 'GET /ready HTTP/1.0\r\n\r\n' >&3 && grep -x ready <&3
      interval: 2s
      retries: 15

  service:
    image: docker.io/library/python:3.13-slim
    command: python3 /service.py --host 0.0.0.0 --token-file /run/secrets/token --fail-percent 10
    init: true # as process 1, Python would ignore SIGTERM
    user: nobody
    volumes: ["./service.py:/service.py:ro", "./secrets:/run/secrets:ro"]

  # These two stand in for your cluster and its traffic.
  producer:
    image: localhost/retriable-consumer:relay
    pull_policy: never
    command: service producer
    depends_on:
      relay: { condition: service_started } # for its image
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_TOPIC: orders
      RECORDS_PER_SECOND: 5

  kafka:
    extends: { file: ../../docker-compose.yml, service: kafka }

volumes:
  kafka:
