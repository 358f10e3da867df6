package lessons;

import static lessons.Lesson.BACKOFF_MS;
import static lessons.Lesson.POLL_TIMEOUT;
import static lessons.Lesson.RETRIES;
import static lessons.Lesson.TOPICS;
import static lessons.Lesson.call;
import static lessons.Lesson.isRunning;
import static lessons.Lesson.log;

import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;

/** Retries a few times between two polls, and then skips the record. */
public final class Limited {
  public static void main(String[] args) throws InterruptedException {
    var properties = Lesson.properties(Map.of("enable.auto.commit", false, "max.poll.records", 1));
    try (var consumer = new KafkaConsumer<String, String>(properties)) {
      consumer.subscribe(TOPICS);
      while (isRunning()) {
        for (var record : consumer.poll(POLL_TIMEOUT)) {
          for (var retries = 0; !call(record); retries++) {
            if (retries == RETRIES) {
              log("skipped", "skipped: lost once committed");
              break;
            }
            Thread.sleep(BACKOFF_MS);
          }
          // Delivered or given up: the offset cannot tell the two apart.
          consumer.commitSync();
        }
      }
    }
  }
}
