"""Pauses, seeks back to the failed record, keeps polling, and resumes."""

import time

from confluent_kafka import Consumer
from lesson import BACKOFF, PROPERTIES, TOPIC, call, is_running, place_of


def main() -> None:
    consumer = Consumer(PROPERTIES | {"enable.auto.offset.store": False})
    # A pause outlives a rebalance: a partition that left and came back would stay silent.
    consumer.subscribe([TOPIC], on_revoke=Consumer.resume)
    resume_at: dict[int, float] = {}
    while is_running():
        for place in consumer.assignment():
            if place.partition in resume_at and resume_at[place.partition] <= time.monotonic():
                del resume_at[place.partition]
                consumer.resume([place])
        # A paused partition gives nothing, and the poll still shows that the loop is alive.
        record = consumer.poll(0.1)
        if record is None or record.error():
            continue
        if call(record):
            consumer.store_offsets(record)
        else:
            place = place_of(record)
            consumer.pause([place])
            consumer.seek(place)
            resume_at[place.partition] = time.monotonic() + BACKOFF
    consumer.close()


if __name__ == "__main__":
    main()
