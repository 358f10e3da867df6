package billing;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.google.gson.JsonParseException;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import java.util.Map;
import java.util.Optional;
import java.util.Properties;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Charges an order through the payment API. */
final class Billing {
  record Order(String id, long cents) {}

  /** The status is 0 if there was no answer. */
  record Answer(int status, long waitSeconds) {
    boolean isAccepted() {
      return status / 100 == 2;
    }

    boolean isFinal() {
      return status == 400 || status == 422;
    }
  }

  private static final Gson JSON = new Gson();
  private static final HttpClient HTTP = HttpClient.newHttpClient();

  static Properties consumerProperties() {
    var properties = new Properties();
    properties.put("bootstrap.servers", System.getenv("BROKERS"));
    properties.put("group.id", System.getenv("GROUP"));
    var pollInterval = System.getenv().getOrDefault("MAX_POLL_INTERVAL_MS", "300000");
    properties.put("max.poll.interval.ms", pollInterval);
    properties.put("key.deserializer", ByteArrayDeserializer.class);
    properties.put("value.deserializer", ByteArrayDeserializer.class);
    return properties;
  }

  static Optional<Order> parse(byte[] value) {
    try {
      return Optional.ofNullable(value)
          .map(bytes -> JSON.fromJson(new String(bytes, UTF_8), Order.class))
          .filter(order -> order.id() != null);
    } catch (JsonParseException error) {
      return Optional.empty();
    }
  }

  static Answer charge(Order order) throws InterruptedException {
    var body = JSON.toJson(Map.of("order", order.id(), "cents", order.cents()));
    var request =
        HttpRequest.newBuilder(URI.create(System.getenv("API") + "/charges"))
            .header("Content-Type", "application/json")
            .timeout(Duration.ofSeconds(10))
            .POST(HttpRequest.BodyPublishers.ofString(body));
    try {
      var response = HTTP.send(request.build(), HttpResponse.BodyHandlers.discarding());
      var retryAfter =
          response.headers().firstValue("Retry-After").filter(it -> it.matches("\\d{1,2}"));
      return new Answer(response.statusCode(), retryAfter.map(Long::valueOf).orElse(1L));
    } catch (IOException error) {
      return new Answer(0, 1);
    }
  }

  private Billing() {}
}
