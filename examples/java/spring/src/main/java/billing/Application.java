package billing;

import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.web.client.RestClient;
import tools.jackson.databind.json.JsonMapper;

/** A listener with Spring's defaults. An exception is left to the container's error handler. */
@SpringBootApplication
public class Application {
  record Order(String id, long cents) {}

  private static final Logger LOG = LoggerFactory.getLogger(Application.class);

  private final RestClient payments;
  private final JsonMapper json;

  Application(RestClient.Builder builder, JsonMapper json, @Value("${API}") String api) {
    this.payments = builder.baseUrl(api).build();
    this.json = json;
  }

  public static void main(String[] args) {
    SpringApplication.run(Application.class, args);
  }

  @KafkaListener(topics = "${ORDERS_TOPIC}")
  void charge(ConsumerRecord<String, String> record) {
    var order = json.readValue(record.value(), Order.class);
    var charge = Map.of("order", order.id(), "cents", order.cents());
    payments.post().uri("/charges").body(charge).retrieve().toBodilessEntity();
    LOG.info("{}@{} charged", record.partition(), record.offset());
  }
}
