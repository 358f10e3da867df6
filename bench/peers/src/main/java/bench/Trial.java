package bench;

import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.IntegerDeserializer;

/** One subject's run. The fields are explained in plan.rs. */
record Trial(
    String subject,
    String bootstrapServer,
    String topic,
    String group,
    long records,
    double seconds,
    double warmUpSeconds,
    long callMs,
    int cpuSteps,
    long failurePercent,
    boolean steady,
    int keys,
    int concurrency,
    long backoffMs) {

  /** Fetch settings for throughput. The defaults are sized for many small consumers. */
  Map<String, Object> consumerProperties(String groupId) {
    Map<String, Object> properties = new HashMap<>();
    properties.put("bootstrap.servers", bootstrapServer);
    properties.put("group.id", groupId);
    properties.put("key.deserializer", IntegerDeserializer.class);
    properties.put("value.deserializer", ByteArrayDeserializer.class);
    properties.put("auto.offset.reset", "earliest");
    properties.put("enable.auto.commit", "false");
    properties.put("max.poll.records", 5000);
    properties.put("fetch.max.wait.ms", 10);
    properties.put("receive.buffer.bytes", -1);
    return properties;
  }
}
