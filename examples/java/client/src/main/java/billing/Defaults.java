package billing;

import java.time.Duration;
import java.util.List;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** A poll loop with the client's defaults, which calls again until the charge is accepted. */
public final class Defaults {
  private static final Logger LOG = LoggerFactory.getLogger(Defaults.class);

  public static void main(String[] args) throws InterruptedException {
    try (var consumer = new KafkaConsumer<byte[], byte[]>(Billing.consumerProperties())) {
      consumer.subscribe(List.of(System.getenv("ORDERS_TOPIC")));
      while (true) {
        for (var record : consumer.poll(Duration.ofMillis(100))) {
          var place = record.partition() + "@" + record.offset();
          var order = Billing.parse(record.value());
          if (order.isEmpty()) {
            LOG.warn("{} skipped: not an order", place);
            continue;
          }
          Billing.Answer answer;
          while (!(answer = Billing.charge(order.get())).isAccepted()) {
            LOG.warn("{} failed: status {}", place, answer.status());
            Thread.sleep(1000);
          }
          LOG.info("{} charged", place);
        }
      }
    }
  }
}
