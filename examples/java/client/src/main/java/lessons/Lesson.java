package lessons;

import java.io.IOException;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** What the lessons call and do not teach. It reads the variables of the Rust lessons. */
final class Lesson {
  static final List<String> TOPICS = List.of(System.getenv("KAFKA_TOPIC"));
  static final Duration POLL_TIMEOUT = Duration.ofMillis(100);
  static final int RETRIES = number("KAFKA_NUMBER_RETRY");
  static final int BACKOFF_MS = number("RETRY_BACKOFF_MS");

  private static volatile boolean isRunning = true;
  private static int calls;

  static {
    var loop = Thread.currentThread();
    Runnable stop =
        () -> {
          isRunning = false;
          try {
            loop.join();
          } catch (InterruptedException error) {
            Thread.currentThread().interrupt();
          }
        };
    Runtime.getRuntime().addShutdownHook(new Thread(stop));
  }

  static boolean isRunning() {
    return isRunning;
  }

  /** A consumer's properties, with a lesson's own. */
  static Map<String, Object> properties(Map<String, Object> own) {
    var all = new HashMap<>(own);
    all.put("bootstrap.servers", System.getenv("KAFKA_BOOTSTRAP_SERVERS"));
    all.put("group.id", System.getenv("KAFKA_GROUP_ID"));
    all.put("client.id", System.getenv().getOrDefault("KAFKA_CLIENT_ID", "lesson"));
    all.put("auto.offset.reset", "earliest");
    all.put("auto.commit.interval.ms", number("KAFKA_COMMIT_INTERVAL_MS"));
    all.put("max.poll.interval.ms", number("KAFKA_MAX_POLL_INTERVAL_MS"));
    all.put("session.timeout.ms", number("KAFKA_SESSION_TIMEOUT_MS"));
    all.put("heartbeat.interval.ms", number("KAFKA_HEARTBEAT_INTERVAL_MS"));
    // A resumed partition has to wait for the fetch that is under way for the others.
    all.put("fetch.max.wait.ms", 50);
    all.put("key.deserializer", StringDeserializer.class);
    all.put("value.deserializer", StringDeserializer.class);
    return all;
  }

  static Map<String, Object> producerProperties() {
    return Map.of(
        "bootstrap.servers", System.getenv("KAFKA_BOOTSTRAP_SERVERS"),
        "key.serializer", StringSerializer.class,
        "value.serializer", StringSerializer.class);
  }

  static void log(String event, String message) {
    System.out.printf("{\"level\":\"WARN\",\"event\":\"%s\",\"message\":\"%s\"}%n", event, message);
  }

  static TopicPartition partitionOf(ConsumerRecord<?, ?> record) {
    return new TopicPartition(record.topic(), record.partition());
  }

  /** One call to the service. Returns whether it accepted the record. */
  static boolean call(ConsumerRecord<?, ?> record) throws InterruptedException {
    return statusOfCall(record) == 200;
  }

  /** One call to the service. Returns the status of its answer, or 0 if there was none. */
  static int statusOfCall(ConsumerRecord<?, ?> record) throws InterruptedException {
    int status;
    try {
      var url = URI.create(System.getenv("KAFKA_EXTERNAL_SERVICE_URL")).toURL();
      var request = (HttpURLConnection) url.openConnection();
      request.setRequestProperty("Idempotency-Key", partitionOf(record) + "-" + record.offset());
      request.setReadTimeout(5000);
      request.setDoOutput(true);
      // Streaming also keeps Java from repeating a call by itself.
      request.setChunkedStreamingMode(0);
      try (var body = request.getOutputStream()) {
        body.write(String.valueOf(record.value()).getBytes("UTF-8"));
        body.flush();
        crashIfAsked();
      }
      status = request.getResponseCode();
      request.disconnect();
    } catch (IOException error) {
      status = 0;
    }
    if (status != 200) {
      var place = "partition=" + record.partition() + " offset=" + record.offset();
      log("call_failed", "call failed  " + place);
      Thread.sleep(number("DURATION_SLEEP_SERVICE_FAIL"));
    }
    return status;
  }

  /**
   * In a call that outlasts the commit interval. Only once, or a restart might never get past it.
   */
  private static void crashIfAsked() throws IOException, InterruptedException {
    if (String.valueOf(calls++).equals(System.getenv("CRASH_AFTER_RECORDS"))) {
      var note = Path.of(System.getenv("KAFKA_OFFSET_STORE_PATH"), "has-crashed");
      if (Files.notExists(note)) {
        Files.createFile(note);
        Thread.sleep(number("KAFKA_COMMIT_INTERVAL_MS") + 1000);
        Runtime.getRuntime().halt(70);
      }
    }
  }

  private static int number(String variable) {
    return Integer.parseInt(System.getenv().getOrDefault(variable, "0"));
  }

  private Lesson() {}
}
