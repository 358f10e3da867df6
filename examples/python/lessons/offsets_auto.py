"""Leaves the offsets to librdkafka's defaults, so a crash loses the record in hand."""

import time

from confluent_kafka import Consumer
from lesson import BACKOFF, PROPERTIES, TOPIC, call, is_running


def main() -> None:
    consumer = Consumer(PROPERTIES)
    consumer.subscribe([TOPIC])
    while is_running():
        # This stores the record's offset, and a background thread may commit it at any time.
        record = consumer.poll(0.1)
        if record is None or record.error():
            continue
        while not call(record):
            time.sleep(BACKOFF)
    consumer.close()


if __name__ == "__main__":
    main()
