package example;

import java.util.function.Consumer;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;

/** Takes a broker, a topic and its dead-letter topic. */
@SpringBootApplication
public class Main {
  public static void main(String[] args) {
    String binding = "--spring.cloud.stream.bindings.orders-in-0.";
    String kafka = "--spring.cloud.stream.kafka.bindings.orders-in-0.consumer.";
    SpringApplication.run(
        Main.class,
        "--spring.kafka.bootstrap-servers=" + args[0],
        binding + "destination=" + args[1],
        binding + "group=" + args[1],
        binding + "consumer.max-attempts=1",
        kafka + "enable-dlq=true",
        kafka + "dlq-name=" + args[2]);
  }

  @Bean
  Consumer<String> orders() {
    return value -> {
      if (value.equals("poison")) {
        throw new IllegalStateException("it is poison");
      }
    };
  }
}
