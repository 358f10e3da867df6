"""Stores an offset only when its record is finished, and polls between two attempts."""

import os
import signal
import threading

from billing import CONSUMER, Rejected, Unavailable, charge, log, parse
from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition

TOPIC = os.environ["ORDERS_TOPIC"]
# By default poll() stores the offset, and a commit can pass the record in hand.
consumer = Consumer(
    {**CONSUMER, "auto.offset.reset": "earliest", "enable.auto.offset.store": False}
)
# The default timeout is as long as max.poll.interval.ms.
producer = Producer({"bootstrap.servers": os.environ["BROKERS"], "delivery.timeout.ms": 5000})


def settle(record: Message, place: str) -> None:
    """One attempt to charge or dead-letter it."""
    try:
        charge(parse(record.value()))
        log.info("%s charged", place)
    except Rejected as error:
        log.warning("%s rejected: %s", place, error)
        reports: list[KafkaError | None] = []
        producer.produce(
            os.environ["REJECTED_TOPIC"],
            record.value(),
            record.key(),
            on_delivery=lambda failure, _: reports.append(failure),
        )
        producer.flush()
        if (failure := reports[0]) is not None:
            raise Unavailable(f"not dead-lettered: {failure.str()}") from error


stopping = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())
consumer.subscribe([TOPIC])
while not stopping.is_set():
    record = consumer.poll(1)
    if record is None:
        continue
    if record.error():
        log.warning("Kafka: %s", record.error())
        continue
    partition, offset = record.partition() or 0, record.offset() or 0
    try:
        settle(record, f"{partition}@{offset}")
        consumer.store_offsets(record)
    except Unavailable as error:
        log.warning("%s@%s failed: %s", partition, offset, error)
        consumer.seek(TopicPartition(TOPIC, partition, offset))
        stopping.wait(error.wait)
consumer.close()
