package bench;

import io.confluent.parallelconsumer.PCRetriableException;
import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.time.Duration;
import java.util.List;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.listener.BatchMessageListener;
import org.springframework.kafka.listener.ConcurrentMessageListenerContainer;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.listener.MessageListener;
import org.springframework.kafka.support.TopicPartitionOffset;
import org.springframework.util.backoff.FixedBackOff;

/** Starts each peer with key order and endless retries. What is returned stops it. */
final class Peers {
  private static final int PARTITIONS = 3;

  private Peers() {}

  static Runnable start(Trial trial, String group, Handler handler) {
    return switch (trial.subject()) {
      case "parallel-consumer" -> parallelConsumer(trial, group, handler);
      case "spring-kafka", "spring-kafka-batch" -> springKafka(trial, group, handler);
      default -> throw new IllegalArgumentException("no such peer: " + trial.subject());
    };
  }

  private static Runnable parallelConsumer(Trial trial, String group, Handler handler) {
    // A unit of concurrency is a thread. Threads that never wait only get in each other's way.
    int threads = trial.callMs() == 0 ? 4 : trial.concurrency();
    // With so few threads it needs a fixed buffer. With many, its own sizing (0) is faster.
    int buffer = trial.callMs() == 0 ? 30_000 : 0;
    var options =
        ParallelConsumerOptions.<Integer, byte[]>builder()
            .consumer(new KafkaConsumer<>(trial.consumerProperties(group)))
            .ordering(ParallelConsumerOptions.ProcessingOrder.KEY)
            .maxConcurrency(threads)
            .messageBufferSize(buffer)
            .retryDelayProvider(failed -> Duration.ofMillis(trial.backoffMs()))
            .build();
    var processor = ParallelStreamProcessor.createEosStreamProcessor(options);
    processor.subscribe(List.of(trial.topic()));
    processor.poll(
        context -> {
          if (!handler.call(context.value())) {
            throw new PCRetriableException("the call failed");
          }
        });
    return processor::closeDontDrainFirst;
  }

  /** Spring keeps order with one thread for each partition, which also waits out the backoffs. */
  private static Runnable springKafka(Trial trial, String group, Handler handler) {
    // Assigned by hand, so that no rebalance among the threads falls into the measured time.
    var partitions =
        IntStream.range(0, PARTITIONS)
            .mapToObj(partition -> new TopicPartitionOffset(trial.topic(), partition));
    var properties = new ContainerProperties(partitions.toArray(TopicPartitionOffset[]::new));
    properties.setStopImmediate(true);
    BatchMessageListener<Integer, byte[]> batches =
        records -> {
          for (ConsumerRecord<Integer, byte[]> record : records) {
            handler.call(record.value());
          }
        };
    MessageListener<Integer, byte[]> singles =
        record -> {
          if (!handler.call(record.value())) {
            throw new IllegalStateException("the call failed");
          }
        };
    // A batch listener is Spring's fastest, and will do where no call fails or takes time.
    properties.setMessageListener(trial.subject().endsWith("-batch") ? batches : singles);
    var errors =
        new DefaultErrorHandler(
            new FixedBackOff(trial.backoffMs(), FixedBackOff.UNLIMITED_ATTEMPTS));
    // Retries from memory, where the default would fetch the records again.
    errors.setSeekAfterError(false);
    var consumers =
        new DefaultKafkaConsumerFactory<Integer, byte[]>(trial.consumerProperties(group));
    var container = new ConcurrentMessageListenerContainer<>(consumers, properties);
    container.setConcurrency(PARTITIONS);
    container.setCommonErrorHandler(errors);
    container.start();
    return container::stop;
  }
}
