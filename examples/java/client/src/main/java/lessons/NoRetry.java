package lessons;

import static lessons.Lesson.POLL_TIMEOUT;
import static lessons.Lesson.TOPICS;
import static lessons.Lesson.call;
import static lessons.Lesson.isRunning;
import static lessons.Lesson.log;

import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;

/** Calls once, and skips a record whose call fails. */
public final class NoRetry {
  public static void main(String[] args) throws InterruptedException {
    var properties = Lesson.properties(Map.of("enable.auto.commit", false, "max.poll.records", 1));
    try (var consumer = new KafkaConsumer<String, String>(properties)) {
      consumer.subscribe(TOPICS);
      while (isRunning()) {
        for (var record : consumer.poll(POLL_TIMEOUT)) {
          if (!call(record)) {
            log("skipped", "skipped: lost once committed");
          }
          // This says "everything up to this record is done".
          consumer.commitSync();
        }
      }
    }
  }
}
