package lessons;

import static lessons.Lesson.BACKOFF_MS;
import static lessons.Lesson.POLL_TIMEOUT;
import static lessons.Lesson.TOPICS;
import static lessons.Lesson.call;
import static lessons.Lesson.isRunning;

import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;

/** Leaves the offsets to the client's defaults, so a crash repeats records and loses none. */
public final class OffsetsAuto {
  public static void main(String[] args) throws InterruptedException {
    var properties = Lesson.properties(Map.of());
    try (var consumer = new KafkaConsumer<String, String>(properties)) {
      consumer.subscribe(TOPICS);
      while (isRunning()) {
        // The automatic commit happens in here, for what the earlier polls returned.
        for (var record : consumer.poll(POLL_TIMEOUT)) {
          while (!call(record)) {
            Thread.sleep(BACKOFF_MS);
          }
        }
      }
    }
  }
}
