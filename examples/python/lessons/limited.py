"""Retries a few times between two polls, and then skips the record."""

import time

from confluent_kafka import Consumer
from lesson import BACKOFF, PROPERTIES, RETRIES, TOPIC, call, is_running, log


def main() -> None:
    consumer = Consumer(PROPERTIES | {"enable.auto.offset.store": False})
    consumer.subscribe([TOPIC])
    while is_running():
        record = consumer.poll(0.1)
        if record is None or record.error():
            continue
        for _ in range(1 + RETRIES):
            if call(record):
                break
            time.sleep(BACKOFF)
        else:
            log("skipped", "skipped: lost once committed")
        # Delivered or given up: the offset cannot tell the two apart.
        consumer.store_offsets(record)
    consumer.close()


if __name__ == "__main__":
    main()
