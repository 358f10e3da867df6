# The same lessons, fast enough for a talk: an eviction every 10 s, and losses within seconds.
#
#   docker compose -f docker-compose.yml -f docker-compose.talk.yml up -d

services:
  no-retry-consumer:
    environment:
      KAFKA_COMMIT_INTERVAL_MS: 1000 # the page shows a loss once the commit has passed it

  limited-retries-consumer:
    environment:
      KAFKA_NUMBER_RETRY: 3 # 4 calls lose about one record in three
      KAFKA_COMMIT_INTERVAL_MS: 1000

  infinite-retries-consumer:
    environment:
      KAFKA_COMMIT_INTERVAL_MS: 1000

  max-poll-internal-raising-consumer:
    environment:
      KAFKA_SIMULATE_EXTERNAL: "false" # real calls: mend the service on the page, and the loop ends
      DURATION_SLEEP_SERVICE_FAIL: 460 # 21 calls of 20 ms, each with this wait, take 10 s
      KAFKA_MAX_POLL_INTERVAL_MS: 7000
      KAFKA_COMMIT_INTERVAL_MS: 1000

  mock-service:
    environment:
      FAILING_GROUPS: max-poll-internal-raising-consumer-group # all of its calls fail

  lag-ui:
    environment:
      COMPOSE_FILES: docker-compose.yml,docker-compose.talk.yml
