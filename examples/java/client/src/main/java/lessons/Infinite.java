package lessons;

import static lessons.Lesson.BACKOFF_MS;
import static lessons.Lesson.POLL_TIMEOUT;
import static lessons.Lesson.TOPICS;
import static lessons.Lesson.call;
import static lessons.Lesson.isRunning;
import static lessons.Lesson.partitionOf;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;

/** Pauses, seeks back to the failed record, keeps polling, and resumes. */
public final class Infinite {
  public static void main(String[] args) throws InterruptedException {
    var properties = Lesson.properties(Map.of("enable.auto.commit", false, "max.poll.records", 1));
    try (var consumer = new KafkaConsumer<String, String>(properties)) {
      consumer.subscribe(TOPICS);
      var resumeAt = new HashMap<TopicPartition, Long>();
      while (isRunning()) {
        for (var partition : consumer.paused()) {
          if (resumeAt.get(partition) <= System.currentTimeMillis()) {
            consumer.resume(List.of(partition));
          }
        }
        // A paused partition gives nothing, and the poll still shows that the loop is alive.
        for (var record : consumer.poll(POLL_TIMEOUT)) {
          if (call(record)) {
            consumer.commitSync();
          } else {
            var partition = partitionOf(record);
            consumer.pause(List.of(partition));
            consumer.seek(partition, record.offset());
            resumeAt.put(partition, System.currentTimeMillis() + BACKOFF_MS);
          }
        }
      }
    }
  }
}
