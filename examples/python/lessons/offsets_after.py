"""Stores an offset after its call, so a crash loses nothing."""

import time

from confluent_kafka import Consumer
from lesson import BACKOFF, PROPERTIES, TOPIC, call, is_running


def main() -> None:
    consumer = Consumer(PROPERTIES | {"enable.auto.offset.store": False})
    consumer.subscribe([TOPIC])
    while is_running():
        record = consumer.poll(0.1)
        if record is None or record.error():
            continue
        while not call(record):
            time.sleep(BACKOFF)
        # The background thread commits only what is stored here.
        consumer.store_offsets(record)
    consumer.close()


if __name__ == "__main__":
    main()
