// Retries inside eachMessage with a heartbeat between attempts, and dead-letters what cannot succeed.

import { setTimeout as sleep } from "node:timers/promises";
import { Kafka, Partitioners } from "kafkajs";
import { charge } from "./billing.js";

const { BROKERS, GROUP, ORDERS_TOPIC, REJECTED_TOPIC } = process.env;
const kafka = new Kafka({ brokers: BROKERS.split(",") });
const consumer = kafka.consumer({ groupId: GROUP });
const producer = kafka.producer({
  createPartitioner: Partitioners.DefaultPartitioner,
  retry: { retries: 1 },
});
let isStopping = false;

/** One attempt to charge or dead-letter it. @param {import("kafkajs").KafkaMessage} message */
async function settle({ key, value }) {
  try {
    const order = JSON.parse(value ?? "");
    if (typeof order?.id !== "string") throw new SyntaxError("not an order");
    await charge(order);
    return "charged";
  } catch (error) {
    if (!error.isFinal && !(error instanceof SyntaxError)) throw error;
    await producer.send({ topic: REJECTED_TOPIC, messages: [{ key, value }] });
    return `rejected: ${error.message}`;
  }
}

/** @param {import("kafkajs").EachMessagePayload} payload */
async function eachMessage({ partition, message, heartbeat }) {
  for (;;) {
    try {
      console.log(`${partition}@${message.offset} ${await settle(message)}`);
      return;
    } catch (error) {
      console.log(`${partition}@${message.offset} failed: ${error.message}`);
      for (let waited = 0; waited < (error.waitMs ?? 1000); waited += 1000) {
        // Returning would mark the record as finished.
        if (isStopping) throw error;
        // Nothing else sends one meanwhile. It throws at a rebalance, and the client rejoins.
        await heartbeat();
        await sleep(1000);
      }
    }
  }
}

process.once("SIGTERM", async () => {
  isStopping = true;
  await consumer.disconnect();
  await producer.disconnect();
  process.exit();
});
await producer.connect();
await consumer.connect();
await consumer.subscribe({ topics: [ORDERS_TOPIC], fromBeginning: true });
await consumer.run({ eachMessage });
