"""Sets aside a record that can never succeed, and tries any other again."""

import os
import time

from confluent_kafka import Consumer, Message, Producer
from lesson import BACKOFF, BROKER, PROPERTIES, TOPIC, is_running, place_of, status_of_call


def dead_letter(producer: Producer, record: Message) -> bool:
    """Returns whether the broker has acknowledged the copy."""
    errors = []
    producer.produce(
        os.environ["DEAD_LETTER_TOPIC"],
        record.value(),
        record.key(),
        on_delivery=lambda error, _: errors.append(error),
    )
    producer.flush()
    return errors == [None]


def main() -> None:
    producer = Producer(BROKER | {"delivery.timeout.ms": 5000})
    consumer = Consumer(PROPERTIES | {"enable.auto.offset.store": False})
    consumer.subscribe([TOPIC])
    while is_running():
        record = consumer.poll(0.1)
        if record is None or record.error():
            continue
        status = status_of_call(record)
        # 422 blames the record. Any other failure may be the service's.
        if status == 200 or (status == 422 and dead_letter(producer, record)):
            consumer.store_offsets(record)
        else:
            consumer.seek(place_of(record))
            time.sleep(BACKOFF)
    consumer.close()


if __name__ == "__main__":
    main()
