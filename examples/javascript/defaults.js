// eachMessage with the client's defaults. An error is left to the client, which retries.

import { Kafka } from "kafkajs";
import { charge } from "./billing.js";

const { BROKERS, GROUP, ORDERS_TOPIC } = process.env;
const kafka = new Kafka({ brokers: BROKERS.split(",") });
const consumer = kafka.consumer({ groupId: GROUP });

await consumer.connect();
await consumer.subscribe({ topics: [ORDERS_TOPIC] });
await consumer.run({
  async eachMessage({ partition, message }) {
    await charge(JSON.parse(message.value.toString()));
    console.log(`${partition}@${message.offset} charged`);
  },
});
