package lessons;

import static lessons.Lesson.BACKOFF_MS;
import static lessons.Lesson.POLL_TIMEOUT;
import static lessons.Lesson.RETRIES;
import static lessons.Lesson.TOPICS;
import static lessons.Lesson.call;
import static lessons.Lesson.isRunning;
import static lessons.Lesson.log;

import java.util.Map;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.KafkaConsumer;

/** Retries for longer than max.poll.interval.ms, and is evicted again and again. */
public final class PollViolation {
  public static void main(String[] args) throws InterruptedException {
    var properties = Lesson.properties(Map.of("enable.auto.commit", false, "max.poll.records", 1));
    try (var consumer = new KafkaConsumer<String, String>(properties)) {
      consumer.subscribe(TOPICS);
      while (isRunning()) {
        for (var record : consumer.poll(POLL_TIMEOUT)) {
          // No poll in here. Heartbeats go on, but they only show that the process lives.
          for (var retries = 0; !call(record) && retries < RETRIES; retries++) {
            Thread.sleep(BACKOFF_MS);
          }
          try {
            consumer.commitSync();
          } catch (CommitFailedException error) {
            // The client has left the group. The next poll joins again, at the old commit.
            log("commit_refused", "commit refused");
          }
        }
      }
    }
  }
}
