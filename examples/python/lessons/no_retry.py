"""Calls once, and skips a record whose call fails."""

from confluent_kafka import Consumer
from lesson import PROPERTIES, TOPIC, call, is_running, log


def main() -> None:
    consumer = Consumer(PROPERTIES | {"enable.auto.offset.store": False})
    consumer.subscribe([TOPIC])
    while is_running():
        record = consumer.poll(0.1)
        if record is None or record.error():
            continue
        if not call(record):
            log("skipped", "skipped: lost once committed")
        # The next background commit says "everything up to this record is done".
        consumer.store_offsets(record)
    consumer.close()


if __name__ == "__main__":
    main()
