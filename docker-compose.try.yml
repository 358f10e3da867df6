# The change that each lesson's card suggests under "Try this". Name the one service to change:
#
#   docker compose -f docker-compose.yml -f docker-compose.try.yml up -d --no-deps limited-retries-consumer
#
# The same command without this file undoes it.

services:
  mock-service:
    environment:
      PERCENT_OF_ERROR: 10

  limited-retries-consumer:
    environment:
      KAFKA_NUMBER_RETRY: 30

  infinite-retries-consumer:
    environment:
      PAUSE_SCOPE: partition

  max-poll-internal-raising-consumer:
    environment:
      KAFKA_NUMBER_RETRY: 2

  rebalance-consumer:
    environment:
      REBALANCE_GUARD: epoch

  offsets-consumer:
    environment:
      OFFSET_MODE: store-after
      CRASH_AFTER_RECORDS: 10

  retry-topics-consumer:
    environment:
      RETRY_DELAYS_MS: 1000,2000,4000,8000,16000

  share-consumer:
    environment:
      ON_FAILURE: hold

  resilient-consumer:
    environment:
      KAFKA_NUMBER_RETRY: 2
