# docker compose up -d                        start the stack; the page is http://localhost:8082
# docker compose logs -f no-retry-consumer    watch one lesson
# docker compose up -d                        again, after changing a variable below
#
# docs/settings.md describes every variable. If a port is taken, set LAG_UI_PORT,
# MOCK_SERVICE_PORT or BROKER_PORT in your shell.

x-service: &service
  # mock-service builds it for all, so each of the others depends on that one.
  image: localhost/retriable-consumer:${COMPOSE_PROJECT_NAME:-local}
  pull_policy: never
  init: true # as process 1, a lesson could not crash by a signal

x-consumer: &consumer
  <<: *service
  depends_on:
    kafka: { condition: service_healthy }
    mock-service: { condition: service_healthy }
    producer: { condition: service_started }

# The image has bash but no curl.
x-health: &health
  test:
    - CMD
    - bash
    - -c
    - >-
      exec 3<>/dev/tcp/127.0.0.1/$${LISTEN_ADDR##*:} &&
      printf 'GET /health HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n' >&3 &&
      read -r _ status _ <&3 && [[ $$status == 200 ]]
  interval: 1s
  timeout: 5s
  retries: 60

services:
  no-retry-consumer:
    <<: *consumer
    command: service no-retry-consumer
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      KAFKA_GROUP_ID: no-retriable-consumer-group # a new name reads the topic again
      KAFKA_NUMBER_RETRY: 0 # one call; if it fails, the record is lost
      KAFKA_RESET_STRATEGY: earliest # where to start without a commit
      KAFKA_COMMIT_INTERVAL_MS: 10000 # a crash repeats up to this much work

  limited-retries-consumer:
    <<: *consumer
    command: service limited-retries-consumer
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      KAFKA_GROUP_ID: limited-retriable-consumer-group # a new name reads the topic again
      KAFKA_NUMBER_RETRY: 10 # 11 calls, then the record is lost; -1 never gives up
      KAFKA_RESET_STRATEGY: earliest # where to start without a commit
      KAFKA_MAX_POLL_INTERVAL_MS: 300000 # all calls between two polls must fit in this
      KAFKA_MAX_POLL_RECORDS: 1 # records handled between two polls
      KAFKA_COMMIT_INTERVAL_MS: 10000 # a crash repeats up to this much work
      RETRY_BACKOFF_MS: 0 # wait between two calls, without polling

  infinite-retries-consumer:
    <<: *consumer
    command: service infinite-retries-consumer
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      KAFKA_GROUP_ID: infinite-retriable-consumer-group # a new name reads the topic again
      KAFKA_NUMBER_RETRY: -1 # never give up
      KAFKA_RESET_STRATEGY: earliest # where to start without a commit
      KAFKA_MAX_POLL_INTERVAL_MS: 300000 # lower it: a paused consumer still polls
      KAFKA_COMMIT_INTERVAL_MS: 10000 # a crash repeats up to this much work
      RETRY_BACKOFF_MS: 100 # wait between two calls, spent polling
      PAUSE_SCOPE: all # or partition, so that the other partitions go on

  max-poll-internal-raising-consumer:
    <<: *consumer
    command: service max-poll-internal-raising-consumer
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      KAFKA_GROUP_ID: max-poll-internal-raising-consumer-group # a new name reads the topic again
      KAFKA_NUMBER_RETRY: 20 # 21 calls of 4 s are 84 s without a poll
      KAFKA_RESET_STRATEGY: earliest # where to start without a commit
      KAFKA_MAX_POLL_INTERVAL_MS: 60000 # the group evicts it after 60 s
      KAFKA_MAX_POLL_RECORDS: 1 # records handled between two polls
      KAFKA_SIMULATE_EXTERNAL: "true" # fake the call; "false" calls mock-service
      KAFKA_EXTERNAL_PERCENTAGE_FAILURES: 100 # of the simulated calls
      DURATION_SLEEP_SERVICE_FAIL: 4000 # ms that a simulated call takes
      KAFKA_COMMIT_INTERVAL_MS: 10000 # the commit comes too late, and is refused

  resilient-consumer:
    <<: *consumer
    command: service resilient-consumer
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      KAFKA_GROUP_ID: resilient-consumer-group # a new name reads the topic again
      KAFKA_NUMBER_RETRY: -1 # never give up; N sends a record to the dead letters after N + 1 calls
      CONCURRENCY: 64 # calls at once
      ORDERING: key # or partition, or none
      RETRY_BACKOFF_MS: 100 # the first wait; it grows with each failure
      RETRY_BACKOFF_MAX_MS: 2000 # the longest wait; short, so that a recovery shows soon
      KAFKA_COMMIT_INTERVAL_MS: 10000 # as the other lessons; a crash repeats up to this much work

  # docker compose --profile rebalance up -d
  # docker compose --profile rebalance up -d --scale rebalance-consumer=2
  rebalance-consumer:
    <<: *consumer
    profiles: [rebalance]
    command: service rebalance-consumer
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      REBALANCE_GUARD: ${REBALANCE_GUARD:-none} # none crashes; or owned-partitions, or epoch
      BATCH_SIZE: 5 # 1 is the single-record consumer
      BATCH_TIMEOUT_MS: 5000 # a batch that is not full starts after this long
      CONCURRENCY: 4 # batches at work at once
      KAFKA_SIMULATE_EXTERNAL: "false" # real calls, which the page can judge; see RELIABLE_GROUPS
      SERVICE_TIMEOUT_MS: 600000 # a call that is held can outlast two rebalances
      KAFKA_MAX_PARTITION_FETCH_BYTES: 256 # small fetches, so that a backlog's batches mix partitions
      KAFKA_SESSION_TIMEOUT_MS: 6000 # the group misses a crashed member after this long

  # CRASH_AFTER_RECORDS=10 docker compose --profile offsets up -d
  offsets-consumer:
    <<: *consumer
    profiles: [offsets]
    command: service offsets-consumer
    restart: on-failure # it crashes on purpose, and the lesson is where it resumes
    volumes: [offsets:/data]
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      OFFSET_MODE: ${OFFSET_MODE:-auto} # or store-after, commit-each, off-by-one, file
      CRASH_AFTER_RECORDS: ${CRASH_AFTER_RECORDS:-} # empty: never
      KAFKA_COMMIT_INTERVAL_MS: 10000 # of the background commit
      KAFKA_OFFSET_STORE_PATH: . # for the file mode; the working folder is the volume
      KAFKA_OFFSET_STORE_SYNC_INTERVAL_MS: -1 # fsync never; 0 after each write; N every N ms
      KAFKA_SIMULATE_EXTERNAL: "false" # real calls, which the page can judge; see RELIABLE_GROUPS
      KAFKA_SESSION_TIMEOUT_MS: 6000 # the group misses a crashed member after this long

  # docker compose --profile retry-topics up -d
  retry-topics-consumer:
    <<: *consumer
    profiles: [retry-topics]
    command: service retry-topics-consumer
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      KAFKA_GROUP_ID: retry-topics-group # a new name reads the topic again
      RETRY_DELAYS_MS: ${RETRY_DELAYS_MS:-1000,2000,4000} # a topic for each; then the dead-letter topic
      KAFKA_COMMIT_INTERVAL_MS: 10000 # a crash repeats up to this much work

  # docker compose --profile share up -d
  share-consumer:
    <<: *consumer
    profiles: [share]
    command: service share-consumer
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_EXTERNAL_SERVICE_URL: http://mock-service:8090/service
      KAFKA_GROUP_ID: share-group # a new name reads the topic again
      ON_FAILURE: ${ON_FAILURE:-release} # or hold, to call again without giving the record back
      RETRY_BACKOFF_MS: 100 # wait between two calls for a record that is held
      RECORD_LOCK_MS: ${RECORD_LOCK_MS:-30000} # with no answer by then, the record is delivered again
      KAFKA_MAX_POLL_RECORDS: 10 # records locked by one poll

  # docker compose run --rm lab list
  # docker compose run --rm lab run poll-violation
  lab:
    <<: *service
    profiles: [lab]
    command: list
    depends_on:
      kafka: { condition: service_healthy }
      mock-service: { condition: service_started } # for its image
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092

  producer:
    <<: *service
    command: service producer
    depends_on:
      kafka: { condition: service_healthy }
      mock-service: { condition: service_healthy } # the ledger must be older than the records
    environment:
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      KAFKA_PARTITION: 4 # when it creates the topic
      RECORDS_PER_SECOND: 1 # over all partitions
      KEY_COUNT: ${KEY_COUNT:-100} # distinct keys

  mock-service:
    <<: *service
    build:
      context: .
      args:
        tls: ${BUILD_TLS:-false} # true adds TLS and SCRAM, for a cluster of your own
    command: service mock-service
    ports: ["127.0.0.1:${MOCK_SERVICE_PORT:-8090}:8090"]
    volumes: [ledger:/data]
    healthcheck: *health
    environment:
      LISTEN_ADDR: 0.0.0.0:8090
      LEDGER_DIR: /data # its history of calls outlives the container
      PERCENT_OF_ERROR: 75 # of the calls; the page changes it while the stack runs
      LATENCY_MS: 20 # time that a call takes
      # The lessons under a profile need no failures. Calls of 3 s let a rebalance meet a batch.
      RELIABLE_GROUPS: rebalance-none-group=3s,rebalance-owned-partitions-group=3s,rebalance-epoch-group=3s,offsets-auto-group,offsets-store-after-group,offsets-commit-each-group,offsets-off-by-one-group,offsets-file-group

  lag-ui:
    <<: *service
    command: service lag-ui
    restart: on-failure # unlike a lesson's crash, the page's would teach nothing
    ports: ["127.0.0.1:${LAG_UI_PORT:-8082}:8082"]
    volumes: [page:/data]
    healthcheck: *health
    depends_on:
      kafka: { condition: service_healthy }
      mock-service: { condition: service_healthy }
    environment:
      LISTEN_ADDR: 0.0.0.0:8082
      KAFKA_BOOTSTRAP_SERVER: kafka:9092
      MOCK_SERVICE_URL: http://mock-service:8090
      WRITERS_FILE: /data/writers.json # whose dead-letter records retention has deleted
      # For the commands that the page offers.
      COMPOSE_FILES: docker-compose.yml
      COMPOSE_PORTS: LAG_UI_PORT=${LAG_UI_PORT:-},MOCK_SERVICE_PORT=${MOCK_SERVICE_PORT:-},BROKER_PORT=${BROKER_PORT:-}
      COMPOSE_PROJECT: ${COMPOSE_PROJECT_NAME:-} # empty under docker-compose 1.29

  # kafka:9092 for the containers, 127.0.0.1:29092 for programs on this machine.
  kafka:
    image: docker.io/apache/kafka:4.2.0
    ports: ["127.0.0.1:${BROKER_PORT:-29092}:29092"]
    volumes: [kafka:/var/lib/kafka/data]
    stop_grace_period: 30s
    healthcheck:
      # The broker opens this port once it has joined the quorum. Kafka's own tools start a JVM.
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9092"]
      interval: 1s
      timeout: 5s
      retries: 180
    # Setting any one property discards all of the image's defaults, so these are complete.
    environment:
      CLUSTER_ID: cmV0cmlhYmxlLWNvbnN1bQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:9092,OUTSIDE://:29092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:9092,OUTSIDE://127.0.0.1:${BROKER_PORT:-29092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 4
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_NUM_PARTITIONS: 1
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false" # or a topic could be made with one partition
      # Rebalances and evictions in seconds, so that they can be watched.
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_GROUP_CONSUMER_SESSION_TIMEOUT_MS: 6000
      KAFKA_GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS: 500
      KAFKA_GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: 100
      KAFKA_GROUP_SHARE_SESSION_TIMEOUT_MS: 6000
      KAFKA_GROUP_SHARE_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_GROUP_SHARE_HEARTBEAT_INTERVAL_MS: 500
      KAFKA_GROUP_SHARE_MIN_HEARTBEAT_INTERVAL_MS: 100
      KAFKA_GROUP_SHARE_MIN_RECORD_LOCK_DURATION_MS: 1000
      KAFKA_HEAP_OPTS: -Xmx512m -XX:TieredStopAtLevel=1 # the quick compiler alone starts it sooner
      KAFKA_LOG4J_OPTS: -Dlog4j2.level=WARN # keep the screen for the lessons

volumes:
  kafka:
  ledger:
  offsets:
  page:
