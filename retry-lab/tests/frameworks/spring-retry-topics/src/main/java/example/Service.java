package example;

import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.time.Duration;
import java.util.Objects;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.stereotype.Component;

/** Hands a record to the HTTP service, and throws if the service does not accept it. */
@Component
class Service {
  private final HttpClient client =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
  private final URI url;
  private final Duration timeout;

  Service(@Value("${service.url}") URI url, @Value("${service.timeout-ms}") long timeoutMs) {
    this.url = url;
    this.timeout = Duration.ofMillis(timeoutMs);
  }

  /** {@code name} is the record's topic, partition and offset. */
  void call(String name, String group, byte[] value) throws IOException, InterruptedException {
    var body = Objects.requireNonNullElse(value, new byte[0]);
    var request =
        HttpRequest.newBuilder(url)
            .timeout(timeout)
            .header("Idempotency-Key", name)
            .header("X-Consumer-Group", group)
            .POST(BodyPublishers.ofByteArray(body))
            .build();
    int status = client.send(request, BodyHandlers.discarding()).statusCode();
    if (status / 100 != 2) {
      throw new IOException("the service answered " + status);
    }
  }
}
