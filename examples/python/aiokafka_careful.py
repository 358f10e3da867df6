"""Commits a record only when it is finished, and polls between two attempts."""

import asyncio
import os
import signal

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError
from billing import CONSUMER, Rejected, Unavailable, charge, log, parse


async def settle(record: ConsumerRecord[bytes, bytes], producer: AIOKafkaProducer) -> None:
    """One attempt to charge or dead-letter it."""
    place = f"{record.partition}@{record.offset}"
    try:
        await asyncio.to_thread(charge, parse(record.value))
        log.info("%s charged", place)
    except Rejected as error:
        log.warning("%s rejected: %s", place, error)
        try:
            await producer.send_and_wait(os.environ["REJECTED_TOPIC"], record.value, record.key)
        except KafkaError as failure:
            raise Unavailable(f"not dead-lettered: {failure}") from error


async def consume_one(consumer: AIOKafkaConsumer, producer: AIOKafkaProducer) -> None:
    for records in (await consumer.getmany(timeout_ms=1000, max_records=1)).values():
        record = records[0]
        partition = TopicPartition(record.topic, record.partition)
        try:
            await settle(record, producer)
        except Unavailable as error:
            log.warning("%s@%s failed: %s", record.partition, record.offset, error)
            # A partition that has moved meanwhile starts at its commit anyway.
            if partition in consumer.assignment():
                consumer.seek(partition, min(record.offset, await consumer.position(partition)))
            await asyncio.sleep(error.wait)
        else:
            await consumer.commit({partition: record.offset + 1})


async def main() -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    brokers = CONSUMER["bootstrap.servers"]
    async with (
        # The default waits for the leader alone, which may die with the only copy.
        AIOKafkaProducer(bootstrap_servers=brokers, acks="all") as producer,
        AIOKafkaConsumer(
            os.environ["ORDERS_TOPIC"],
            bootstrap_servers=brokers,
            group_id=CONSUMER["group.id"],
            max_poll_interval_ms=int(CONSUMER["max.poll.interval.ms"]),
            auto_offset_reset="earliest",
            # Auto commit runs beside the loop, and passes the record in hand.
            enable_auto_commit=False,
        ) as consumer,
    ):
        while not stopping.is_set():
            try:
                await consume_one(consumer, producer)
            except KafkaError as error:
                log.warning("Kafka: %s", error)


asyncio.run(main())
