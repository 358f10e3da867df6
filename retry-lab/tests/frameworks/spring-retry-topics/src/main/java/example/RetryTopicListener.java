package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.nio.ByteBuffer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.kafka.annotation.BackOff;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.annotation.RetryableTopic;
import org.springframework.kafka.support.KafkaHeaders;
import org.springframework.stereotype.Component;

/** Spring's own retry topics, with which the lesson of that name can swap records. */
@Component
class RetryTopicListener {
  private final Service service;
  private final String group;

  RetryTopicListener(Service service, @Value("${spring.kafka.consumer.group-id}") String group) {
    this.service = service;
    this.group = group;
  }

  @RetryableTopic(
      attempts = "4",
      backOff =
          @BackOff(delayString = "${first-delay-ms:1000}", multiplier = 2, maxDelay = 600_000))
  @KafkaListener(topics = "${topic}", groupId = "${spring.kafka.consumer.group-id}")
  void call(ConsumerRecord<byte[], byte[]> record) throws IOException, InterruptedException {
    service.call(firstPlace(record), group, record.value());
  }

  private static String firstPlace(ConsumerRecord<byte[], byte[]> record) {
    var headers = record.headers();
    var topic = headers.lastHeader(KafkaHeaders.ORIGINAL_TOPIC);
    if (topic == null) {
      return record.topic() + "-" + record.partition() + "-" + record.offset();
    }
    var partition = ByteBuffer.wrap(headers.lastHeader(KafkaHeaders.ORIGINAL_PARTITION).value());
    var offset = ByteBuffer.wrap(headers.lastHeader(KafkaHeaders.ORIGINAL_OFFSET).value());
    return new String(topic.value(), UTF_8) + "-" + partition.getInt() + "-" + offset.getLong();
  }
}
