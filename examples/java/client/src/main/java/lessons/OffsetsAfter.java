package lessons;

import static lessons.Lesson.BACKOFF_MS;
import static lessons.Lesson.POLL_TIMEOUT;
import static lessons.Lesson.TOPICS;
import static lessons.Lesson.call;
import static lessons.Lesson.isRunning;

import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;

/** Commits after each call, so a crash repeats one record at the most. */
public final class OffsetsAfter {
  public static void main(String[] args) throws InterruptedException {
    var properties = Lesson.properties(Map.of("enable.auto.commit", false, "max.poll.records", 1));
    try (var consumer = new KafkaConsumer<String, String>(properties)) {
      consumer.subscribe(TOPICS);
      while (isRunning()) {
        for (var record : consumer.poll(POLL_TIMEOUT)) {
          while (!call(record)) {
            Thread.sleep(BACKOFF_MS);
          }
          // It commits all that the last poll returned, which is this one record.
          consumer.commitSync();
        }
      }
    }
  }
}
