"""Retries for longer than max.poll.interval.ms, and is evicted again and again."""

import time

from confluent_kafka import Consumer, KafkaException
from lesson import BACKOFF, PROPERTIES, RETRIES, TOPIC, call, is_running, log


def main() -> None:
    consumer = Consumer(PROPERTIES | {"enable.auto.commit": False})
    consumer.subscribe([TOPIC])
    while is_running():
        record = consumer.poll(0.1)
        if record is None or record.error():
            continue
        # No poll in here. Heartbeats go on, but they only show that the process lives.
        for _ in range(1 + RETRIES):
            if call(record):
                break
            time.sleep(BACKOFF)
        try:
            consumer.commit(message=record, asynchronous=False)
        except KafkaException as error:
            # The client has left the group. The next poll joins again, at the old commit.
            log("commit_refused", error)
    consumer.close()


if __name__ == "__main__":
    main()
