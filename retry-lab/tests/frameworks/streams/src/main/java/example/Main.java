package example;

import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.errors.LogAndContinueProcessingExceptionHandler;
import org.apache.kafka.streams.kstream.Consumed;

/** Takes a broker, a topic and its dead-letter topic. Its exception has no message. */
public final class Main {
  public static void main(String[] args) {
    Properties settings = new Properties();
    settings.put("bootstrap.servers", args[0]);
    settings.put("application.id", args[1]);
    settings.put("errors.dead.letter.queue.topic.name", args[2]);
    settings.put("processing.exception.handler", LogAndContinueProcessingExceptionHandler.class);
    StreamsBuilder builder = new StreamsBuilder();
    builder.stream(args[1], Consumed.with(Serdes.String(), Serdes.String()))
        .foreach(
            (key, value) -> {
              if (value.equals("poison")) {
                throw new IllegalStateException();
              }
            });
    new KafkaStreams(builder.build(), settings).start();
  }
}
