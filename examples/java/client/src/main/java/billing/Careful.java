package billing;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Makes one call between two polls, and seeks back to a record whose call failed. */
public final class Careful {
  private static final Logger LOG = LoggerFactory.getLogger(Careful.class);

  public static void main(String[] args) throws InterruptedException {
    var stopping = new CountDownLatch(1);
    var closed = new CompletableFuture<Void>();
    Runnable stop =
        () -> {
          stopping.countDown();
          closed.join();
        };
    Runtime.getRuntime().addShutdownHook(new Thread(stop));

    var properties = Billing.consumerProperties();
    properties.put("auto.offset.reset", "earliest");
    // The default is 500. With one, the automatic commit at the next poll covers finished work
    // only.
    properties.put("max.poll.records", 1);
    var bytes = new ByteArraySerializer();
    try (var producer =
            new KafkaProducer<>(
                Map.of("bootstrap.servers", System.getenv("BROKERS")), bytes, bytes);
        var consumer = new KafkaConsumer<byte[], byte[]>(properties)) {
      consumer.subscribe(List.of(System.getenv("ORDERS_TOPIC")));
      long waitSeconds = 0;
      while (!stopping.await(waitSeconds, TimeUnit.SECONDS)) {
        waitSeconds = 0;
        for (var record : consumer.poll(Duration.ofMillis(100))) {
          var partition = new TopicPartition(record.topic(), record.partition());
          var isFinished = false;
          try {
            waitSeconds = settle(record, producer);
            isFinished = waitSeconds == 0;
          } finally {
            // After an exception too, since close() commits the position.
            if (!isFinished) {
              consumer.seek(partition, record.offset());
            }
          }
        }
      }
    } finally {
      closed.complete(null);
    }
  }

  /**
   * One attempt to charge or dead-letter it. Returns the seconds to wait, or 0 if it is finished.
   */
  private static long settle(
      ConsumerRecord<byte[], byte[]> record, Producer<byte[], byte[]> producer)
      throws InterruptedException {
    var place = record.partition() + "@" + record.offset();
    var order = Billing.parse(record.value());
    if (order.isPresent()) {
      var answer = Billing.charge(order.get());
      LOG.info("{} status {}", place, answer.status());
      if (!answer.isFinal()) {
        return answer.isAccepted() ? 0 : Math.max(answer.waitSeconds(), 1);
      }
    }
    try {
      producer
          .send(new ProducerRecord<>(System.getenv("REJECTED_TOPIC"), record.key(), record.value()))
          .get();
      LOG.warn("{} rejected", place);
      return 0;
    } catch (ExecutionException error) {
      LOG.warn("{} not dead-lettered: {}", place, error.getMessage());
      return 1;
    }
  }
}
