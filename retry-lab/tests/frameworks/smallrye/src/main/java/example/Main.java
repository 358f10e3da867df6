package example;

import jakarta.enterprise.context.ApplicationScoped;
import jakarta.enterprise.inject.se.SeContainerInitializer;
import java.util.Map;
import java.util.concurrent.CompletionStage;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.eclipse.microprofile.reactive.messaging.Incoming;
import org.eclipse.microprofile.reactive.messaging.Message;

/** Takes a broker, a topic, its dead-letter topic and a failure strategy. */
@ApplicationScoped
public class Main {
  public static void main(String[] args) throws InterruptedException {
    Map.of(
            "connector",
            "smallrye-kafka",
            "bootstrap.servers",
            args[0],
            "topic",
            args[1],
            "dead-letter-queue.topic",
            args[2],
            "failure-strategy",
            args[3],
            "delayed-retry-topic.topics",
            args[1] + "_retry_100",
            "auto.offset.reset",
            "earliest",
            "tracing-enabled",
            "false",
            "value.deserializer",
            StringDeserializer.class.getName())
        .forEach(
            (name, value) -> System.setProperty("mp.messaging.incoming.orders." + name, value));
    SeContainerInitializer.newInstance().addBeanClasses(Main.class).initialize();
    Thread.currentThread().join();
  }

  @Incoming("orders")
  public CompletionStage<Void> take(Message<String> record) {
    boolean isPoison = record.getPayload().equals("poison");
    return isPoison ? record.nack(new IllegalStateException("it is poison")) : record.ack();
  }
}
