package lessons;

import static lessons.Lesson.BACKOFF_MS;
import static lessons.Lesson.POLL_TIMEOUT;
import static lessons.Lesson.TOPICS;
import static lessons.Lesson.isRunning;
import static lessons.Lesson.partitionOf;
import static lessons.Lesson.statusOfCall;

import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;

/** Sets aside a record that can never succeed, and tries any other again. */
public final class DeadLetter {
  public static void main(String[] args) throws InterruptedException {
    var properties = Lesson.properties(Map.of("enable.auto.commit", false, "max.poll.records", 1));
    try (var producer = new KafkaProducer<String, String>(Lesson.producerProperties());
        var consumer = new KafkaConsumer<String, String>(properties)) {
      consumer.subscribe(TOPICS);
      while (isRunning()) {
        for (var record : consumer.poll(POLL_TIMEOUT)) {
          var status = statusOfCall(record);
          // 422 blames the record. Any other failure may be the service's.
          if (status == 200 || (status == 422 && deadLetter(producer, record))) {
            consumer.commitSync();
          } else {
            consumer.seek(partitionOf(record), record.offset());
            Thread.sleep(BACKOFF_MS);
          }
        }
      }
    }
  }

  /** Returns whether the broker has acknowledged the copy. */
  private static boolean deadLetter(
      Producer<String, String> producer, ConsumerRecord<String, String> record)
      throws InterruptedException {
    var topic = System.getenv("DEAD_LETTER_TOPIC");
    try {
      producer.send(new ProducerRecord<>(topic, record.key(), record.value())).get();
      return true;
    } catch (ExecutionException error) {
      return false;
    }
  }
}
