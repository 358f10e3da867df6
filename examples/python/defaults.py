"""A poll loop with the client's defaults, which calls again until the charge is accepted."""

import os
import time

from billing import CONSUMER, Rejected, Unavailable, charge, log, parse
from confluent_kafka import Consumer

consumer = Consumer(CONSUMER)
consumer.subscribe([os.environ["ORDERS_TOPIC"]])
while True:
    record = consumer.poll(1)
    if record is None:
        continue
    if record.error():
        log.warning("Kafka: %s", record.error())
        continue
    place = f"{record.partition()}@{record.offset()}"
    try:
        order = parse(record.value())
    except Rejected as error:
        log.warning("%s skipped: %s", place, error)
        continue
    log.info("%s charging %s", place, order.id)
    while True:
        try:
            charge(order)
            break
        except (Rejected, Unavailable) as error:
            log.warning("%s failed: %s", place, error)
            time.sleep(1)
    log.info("%s charged", place)
