"""A loop with aiokafka's defaults, which calls again until the charge is accepted."""

import asyncio
import os

from aiokafka import AIOKafkaConsumer
from billing import CONSUMER, Rejected, Unavailable, charge, log, parse


async def main() -> None:
    async with AIOKafkaConsumer(
        os.environ["ORDERS_TOPIC"],
        bootstrap_servers=CONSUMER["bootstrap.servers"],
        group_id=CONSUMER["group.id"],
        max_poll_interval_ms=int(CONSUMER["max.poll.interval.ms"]),
    ) as consumer:
        async for record in consumer:
            place = f"{record.partition}@{record.offset}"
            try:
                order = parse(record.value)
            except Rejected as error:
                log.warning("%s skipped: %s", place, error)
                continue
            log.info("%s charging %s", place, order.id)
            while True:
                try:
                    await asyncio.to_thread(charge, order)
                    break
                except (Rejected, Unavailable) as error:
                    log.warning("%s failed: %s", place, error)
                    await asyncio.sleep(1)
            log.info("%s charged", place)


asyncio.run(main())
